"""Seeded random programs, each written once for JAX and accounted for in plain NumPy.

A program is a list of steps. Each step rearranges parameters into a weight, multiplies some
activations by it, and does that inside some control flow.
"""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS, WIDTH, LAYERS = 6, 32, 3
# Every parameter contracts its second-last axis.
SHAPES = {"u": (WIDTH, WIDTH), "v": (WIDTH, WIDTH), "s": (LAYERS, WIDTH, WIDTH)}
SHAPES["t"] = SHAPES["s"]
INDEX_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
PERMUTATION = np.random.default_rng(0).permutation(WIDTH)

# (xp, parameters, an index below LAYERS) -> [..., WIDTH, WIDTH]
MATRICES = {
    "plain": lambda xp, p, i: p["u"],
    "layer": lambda xp, p, i: p["s"][1],
    "indexed": lambda xp, p, i: p["s"][i],
    "taken": lambda xp, p, i: xp.take(p["t"], i, 0),
    "joined outputs": lambda xp, p, i: xp.concatenate([p["u"][:, :8], p["v"][:, 8:]], 1),
    "joined inputs": lambda xp, p, i: xp.concatenate([p["v"][:16], p["t"][2, 16:]]),
}
STACKS = {
    "stack": lambda xp, p, i: p["s"],
    "reversed": lambda xp, p, i: p["t"][::-1],
    "stacked": lambda xp, p, i: xp.stack([p["u"], p["s"][i], p["v"]]),
    "joined stacks": lambda xp, p, i: xp.concatenate([p["s"][:2], p["t"][2:]]),
    "repeated": lambda xp, p, i: xp.broadcast_to(p["v"], SHAPES["s"]),
    "gathered": lambda xp, p, i: p["t"][(xp.arange(LAYERS, dtype=i.dtype) + i) % LAYERS],
}
MOVES = {
    "nothing": lambda xp, w: w,
    "roll": lambda xp, w: xp.roll(w, 16, -2),
    "uneven roll": lambda xp, w: xp.roll(w, 5, -2),
    "flip": lambda xp, w: w[..., ::-1, :],
    "permute": lambda xp, w: w[..., PERMUTATION, :],
    "roll outputs": lambda xp, w: xp.roll(w, 8, -1),
    "stride": lambda xp, w: xp.tile(w[..., ::2], 2),
    "there and back": lambda xp, w: w.reshape(*w.shape[:-2], 2, 16, 4, 8).reshape(w.shape),
    "interleave": lambda xp, w: (
        w.reshape(*w.shape[:-2], 2, 16, -1).swapaxes(-2, -3).reshape(w.shape)
    ),
}
# x [..., ROWS, WIDTH] times w [..., WIDTH, WIDTH], as JAX is asked for it.
PRODUCTS = {
    "matmul": jnp.matmul,
    "weight first": lambda x, w: (w.mT @ x.mT).mT,
    "two axes": lambda x, w: jnp.einsum(
        "...tab,...abn->...tn", x.reshape(*x.shape[:-1], 2, 16), w.reshape(*w.shape[:-2], 2, 16, -1)
    ),
    "vmap of rows": lambda x, w: jax.vmap(lambda r: jnp.einsum("...k,...kn", r, w), -2, -2)(x),
}


def _custom_vjp(f, x, w):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x, w: (f(x, w), (x, w)), lambda saved, dy: jax.vjp(f, *saved)[1](dy))
    return g(x, w)


def _sharded(x_axis, w_axis):
    def wrapper(f, x, w):
        def spec(axis):
            return jax.P(*("m" if a == axis else None for a in range(-x.ndim, 0)))

        def body(x, w):
            return lax.psum(x @ w, "m") if w_axis == -2 else x @ w

        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "m")
        out = spec(None if w_axis == -2 else x_axis or w_axis)
        return jax.shard_map(body, mesh=mesh, in_specs=(spec(x_axis), spec(w_axis)), out_specs=out)(
            x, w
        )

    return wrapper


def _twice(f, x, w):
    return lax.fori_loop(0, 2, lambda i, y: y + f(x * (i + 1), w), jnp.zeros_like(x))


def _routed(f, x, w):
    order = lax.top_k(x[..., 0], ROWS)[1][..., None]
    y = f(jnp.take_along_axis(x, order, -2), w)
    return jnp.take_along_axis(y, jnp.argsort(order, -2), -2)


# Each is wrapper(f, x, w), with the multiples of x that it gives to f and adds up.
WRAPPERS = {
    "none": (lambda f, x, w: f(x, w), [1]),
    "jit": (lambda f, x, w: jax.jit(f)(x, w), [1]),
    "remat": (lambda f, x, w: jax.checkpoint(f)(x, w), [1]),
    "cond": (lambda f, x, w: lax.cond(jnp.ones(2).sum() > 0, f, lambda x, w: x, x, w), [1]),
    "loop": (_twice, [1, 2]),
    "routed": (_routed, [1]),
    "custom_vjp": (_custom_vjp, [1]),
    "shard rows": (_sharded(-2, None), [1]),
    "shard inputs": (_sharded(-1, -2), [1]),
    "shard outputs": (_sharded(None, -1), [1]),
}
# How a stack's matrices meet their inputs.
OVER_STACK = {
    "batched": lambda f, x, w: f(x, w),
    "vmap": lambda f, x, w: jax.vmap(f)(x, w),
    "scan": lambda f, x, w: lax.map(lambda pair: f(*pair), (x, w)),
}


@dataclasses.dataclass
class Step:
    source: str
    move: str
    product: str
    wrapper: str
    over_stack: str | None
    index: np.ndarray = dataclasses.field(repr=False)
    x: np.ndarray = dataclasses.field(repr=False)

    def weight(self, xp, params, index):
        return MOVES[self.move](xp, (MATRICES | STACKS)[self.source](xp, params, index))

    def run(self, params, x, index):
        def wrapped(x, w):
            return WRAPPERS[self.wrapper][0](PRODUCTS[self.product], x, w)

        w = self.weight(jnp, params, index)
        return OVER_STACK[self.over_stack](wrapped, x, w) if self.over_stack else wrapped(x, w)


class Program:
    def __init__(self, seed, length=4):
        rng = np.random.default_rng(seed)
        self.params = {name: rng.standard_normal(s, np.float32) for name, s in SHAPES.items()}
        self.steps = [self._step(rng) for _ in range(length)]
        self.inputs = [step.x for step in self.steps], [step.index for step in self.steps]

    @staticmethod
    def _step(rng):
        def pick(options):
            return str(rng.choice(list(options)))

        source = pick(MATRICES | STACKS)
        stack = (LAYERS,) * (source in STACKS)
        # Uneven sizes, so that statistics which end up in the wrong place show.
        sizes = 10 ** rng.uniform(-2, 2, (*stack, 1, 1)) * 10 ** rng.uniform(-1, 1, WIDTH)
        x = (rng.standard_normal((*stack, ROWS, WIDTH)) * sizes).astype(np.float32)
        index = np.asarray(rng.integers(LAYERS), pick(INDEX_DTYPES))
        over_stack = pick(OVER_STACK) if stack else None
        return Step(source, pick(MOVES), pick(PRODUCTS), pick(WRAPPERS), over_stack, index, x)

    def __call__(self, params, inputs):
        return [step.run(params, *each) for step, *each in zip(self.steps, *inputs, strict=True)]

    def __repr__(self):
        return "\n".join(map(repr, self.steps))

    def meetings(self, step):
        """(entry of the stack, parameter, layer, the weight's rows and columns, their inputs)."""
        names, ids = list(SHAPES), {}
        for number, (name, shape) in enumerate(SHAPES.items()):
            ids[name] = number * 10**6 + np.arange(np.prod(shape)).reshape(shape)
        origins = step.weight(np, ids, step.index).reshape(-1, WIDTH, WIDTH)
        for entry, origin in enumerate(origins):
            matrices = origin // 10**6 * 10 + origin % 10**6 // WIDTH**2
            for matrix in np.unique(matrices):
                rows, columns = (np.flatnonzero((matrices == matrix).any(a)) for a in (1, 0))
                inputs = origin[rows, columns[0]] % 10**6 // WIDTH % WIDTH
                yield entry, names[matrix // 10], matrix % 10, rows, columns, inputs

    def rows_seen(self):
        """By (parameter, layer): all its rows of inputs, with NaN where a row has no such input."""
        seen = collections.defaultdict(list)
        for step in self.steps:
            x = step.x.reshape(-1, ROWS, WIDTH)
            for times, meeting in itertools.product(WRAPPERS[step.wrapper][1], self.meetings(step)):
                entry, name, layer, rows, _, inputs = meeting
                placed = np.full((ROWS, WIDTH), np.nan)
                placed[:, inputs] = times * x[entry][:, rows]
                seen[name, layer].append(placed)
        return {key: np.concatenate(rows) for key, rows in seen.items()}

    def with_static_int8(self, weights):
        """The results if each matrix's inputs are rounded to their own range in each step."""
        results = []
        for step in self.steps:
            x, multiples = step.x.reshape(-1, ROWS, WIDTH), WRAPPERS[step.wrapper][1]
            w = step.weight(np, weights, step.index).reshape(-1, WIDTH, WIDTH)
            peaks, y = collections.defaultdict(float), np.zeros(x.shape)
            for entry, name, layer, rows, _, _ in self.meetings(step):
                peak = max(multiples) * np.abs(x[entry][:, rows]).max()
                peaks[name, layer] = max(peaks[name, layer], peak)
            for times, meeting in itertools.product(multiples, self.meetings(step)):
                entry, name, layer, rows, columns, _ = meeting
                scale = np.float32(peaks[name, layer]) / np.float32(127)
                rounded = np.rint(np.float32(times) * x[entry][:, rows] / scale) * scale
                y[entry][:, columns] += rounded @ w[entry][np.ix_(rows, columns)]
            results.append(y.reshape(step.x.shape).astype(np.float32))
        return results
