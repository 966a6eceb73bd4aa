"""Weights as checkpoints hold them, and seeded random converters for them."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from support import VARIED, assert_same_bits, is_qarray, normal

import jaxq

FORMATS = [*VARIED, "act-order", "act-order", "offset", "fp8-tensor", "int4", "uint2-g16"]
INTEGERS = [f for f in FORMATS if "int" in f or f in ("act-order", "offset")]
SHAPES = [(16, 64), (12, 96), (7, 45), (2, 8, 64)]


@functools.cache
def weight(format, seed=0, shape=(128, 128), order=0):
    """[..., out, in]. "act-order" and "offset" are GPTQ's and GGUF's."""
    if format not in ("act-order", "offset"):
        return jaxq.quantize(normal(*shape, seed=seed) * (1 + seed), format)
    rng, grid = np.random.default_rng(seed), (*shape[:-1], -(-shape[-1] // 32))
    options = {"offset": normal(*grid, seed=seed).astype("f2")}
    if format == "act-order":
        groups = np.random.default_rng(order).permutation(np.arange(shape[-1]) // 32)
        options = {"zero_point": rng.integers(0, 16, grid), "group_index": groups}
    values, scale = rng.integers(0, 16, shape), rng.random(grid).astype("f2")
    return jaxq.QArray.from_parts(values, scale, "uint4-g32-asym-f16", **options)


def checked(fn, *args):
    """`rearrange(fn)(*args)`, which must be QArrays with the bits that floats would give."""
    result = jaxq.rearrange(fn)(*args)
    assert all(map(is_qarray, jax.tree.leaves(result, is_leaf=is_qarray)))
    assert_same_bits(jaxq.dequantize(result), fn(*jaxq.dequantize(args)))
    return result


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def shapes(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def layouts(tree):
    return jax.tree.flatten(shapes(tree))


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _move(rng, shape):
    """A random move of one array, as a function and its arguments."""
    axis = int(rng.integers(len(shape)))
    length, before = shape[axis], (slice(None),) * axis
    divisors = [n for n in range(1, length + 1) if length % n == 0]
    start, stop = sorted(rng.choice(length + 1, 2, replace=False).tolist())
    run = _pick(rng, divisors)
    split = (*shape[:axis], -1, run, *shape[axis + 1 :])
    merged = (*shape[:axis], -1, *shape[axis + 2 :])
    whole_runs = rng.permutation(np.arange(length).reshape(-1, run)).ravel()
    moves = [
        *[(jnp.transpose, rng.permutation(len(shape)).tolist())] * 2,
        *[(jnp.reshape, split), (jnp.reshape, merged)] * 2,
        (jnp.reshape, (_pick(rng, divisors), -1)),
        (_index, (*before, slice(start, stop, _pick(rng, [1, 1, 2, 3])))),
        (_index, (*before, slice(length - run, None))),
        (_index, (*before, start if len(shape) > 1 else None)),
        (_index, (*before, rng.integers(-length, length, _pick(rng, [(3,), (2, 4)])))),
        (jnp.take, whole_runs, axis),
        (jnp.take, rng.permutation(length), axis),
        (jnp.flip, axis),
        (jnp.roll, run, axis),
        (jnp.repeat, 2, axis),
        (jnp.expand_dims, axis),
        (jnp.astype, _pick(rng, ["float32", "bfloat16", "float16"])),
    ]
    return _pick(rng, moves)


def _index(x, index):
    return x[index]


class Converter:
    """Moves some weights alike, joins them, and moves the result."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        shape, count = _pick(rng, SHAPES), rng.integers(1, 4)
        choices = _pick(rng, [FORMATS, INTEGERS, [_pick(rng, FORMATS)]])
        self.formats = [_pick(rng, choices) for _ in range(count)]
        self.weights = [weight(format, i, shape) for i, format in enumerate(self.formats)]
        self.before, shape = self._moves(rng, shape)
        self.join = _pick(rng, [jnp.stack, jnp.concatenate]), int(rng.integers(len(shape)))
        joined = getattr(np, self.join[0].__name__)([np.zeros(shape)] * count, self.join[1])
        self.after, _ = self._moves(rng, joined.shape)

    @staticmethod
    def _moves(rng, shape):
        moves = []
        for _ in range(rng.integers(1, 4)):
            move, *args = _move(rng, shape)
            moved = getattr(np, move.__name__, move)(np.zeros(shape), *args).shape
            if len(moved) < 5 and math.prod(moved) < 20_000:
                moves, shape = [*moves, (move, *args)], moved
        return moves, shape

    def __call__(self, weights):
        def moved(x, moves):
            return functools.reduce(lambda x, move: move[0](x, *move[1:]), moves, x)

        join, axis = self.join
        return moved(join([moved(w, self.before) for w in weights], axis), self.after)

    def __repr__(self):
        return f"{self.weights}\n{self.before}\n{self.join}\n{self.after}"
