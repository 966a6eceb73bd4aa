"""Each row of the front end, in both runtimes, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from runtime_support import SUFFIXES, check_export, in_both, run_file

import jaxq

pytestmark = pytest.mark.unoptimized

X = np.random.default_rng(0).standard_normal((4, 6, 5), np.float32)
INDICES = np.array([2, -1, 0, 9, 2, -8], np.int32)  # with a repeat, and two out of bounds


def counted(x, i):
    def step(state):
        return state[0] + 1, jnp.tanh(state[1]) + i[0]

    return lax.while_loop(lambda state: state[0] < i[0], step, (0, x))


def recurrent(x, reverse):
    def step(h, row):
        return jnp.tanh(h + row), (h * row, row.argmax())

    return lax.scan(step, jnp.zeros(5), x.reshape(24, 5), reverse=reverse)


def pooled(x, init, op, window, strides, padding):
    return lax.reduce_window(x, init, op, window, strides, padding)


OPERATIONS = {
    "functions": lambda x, i: [
        *(f(x) for f in (jnp.exp, jnp.sin, jnp.cos, jnp.tan, jnp.tanh, jnp.exp2, jnp.expm1)),
        *(f(x) for f in (jnp.abs, jnp.sign, jnp.floor, jnp.ceil, lax.erf, lax.erfc, lax.logistic)),
        *(f(abs(x)) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt)),
        *(jnp.log1p(x * 1e-6), jnp.expm1(x * 1e-6), jnp.isfinite(1 / jnp.round(x))),
        *(lax.erf(x * 1e-6), lax.rsqrt(jax.nn.relu(x))),
        *(f(jnp.round(2 * x) / 2) for f in (jnp.round, lax.round)),
        *(x**3, x**-2, x**11, x**0, abs(x) ** x, x % 0.7, lax.rem(x, 0.7), lax.clamp(-1.0, x, 0.5)),
    ],
    "activations": lambda x, i: (
        [
            getattr(jax.nn, name)(x)
            for name in "relu relu6 silu gelu elu selu softplus leaky_relu hard_swish mish".split()  # noqa: SIM905
        ]
        + [
            jax.nn.log_softmax(x),
            jax.nn.softmax(x, 1),
            jax.nn.one_hot(i, 4),
            jax.nn.logsumexp(x, 0),
        ]
    ),
    "integers": lambda x, i: [
        *(i // 3, i % 4, i // -2, -i, abs(i), jnp.sign(i), i * i, jnp.clip(i, -1, 3), i.cumsum()),
        *((i * 50).astype("i1") * 3, i.astype("u1") - 4, (x * 200).astype("u1"), x.astype("i4")),
        *(i.sum(), i.max(), i.argmin(), i.astype("u4").astype("f4"), i.astype(bool)),
    ],
    "booleans": lambda x, i: [
        *((x > 0) & (x <= 1), (x < 0) | (x >= 1), (x > 0) ^ (x > 1), i != 2, (x > 0) == (x > 1)),
        *((x > 1).any(1), (x > -1).all((0, 2)), jnp.where(x > 0, x > 1, x < -1), (x > 0).sum()),
        lax.select_n(abs(i) % 3, x[0, :, 0], x[1, :, 0], x[2, :, 0]),
    ],
    "reductions": lambda x, i: [
        *(x.sum((0, 2)), x.prod(1), x.min(0), x.max(), x.mean(-1), x.var(1), x.T.argmax(1)),
        *(x.cumsum(1), lax.cumsum(x, 2, reverse=True), jnp.linalg.norm(x, axis=0)),
    ],
    "moves": lambda x, i: [
        *(x.transpose(2, 0, 1), x.reshape(8, -1).T, x[1:, ::2, None, -3:], x[::-1, :, ::-2]),
        *(jnp.concatenate([x, x[:1] * 2]), jnp.stack([x, -x], 2), jnp.tile(x, (2, 1, 2))),
        *(*jnp.split(x, [1, 4], 1), *jnp.unstack(x), jnp.roll(x, 2, 1), jnp.repeat(x, 2, 1)),
        *(lax.pad(x, 1.5, [(1, -1, 0), (0, 2, 1), (-2, 1, 2)]), jnp.pad(x, 2, "reflect")),
        *(jnp.broadcast_to(i[:, None], x.shape), jnp.triu(x), x, x, jnp.ones(3), x[:0].sum(0)),
        jnp.where(x[:, None, :, None, :, None] > 0, x[None, :, None, :, None, :], 0),
    ],
    "gathers": lambda x, i: [
        *(x[i], x[:, i], x[i, :, i], jnp.take(x, i, 2), x.at[i].get(mode="fill", fill_value=7)),
        *(jnp.take_along_axis(x, x.argsort(1), 1), jax.vmap(lambda r, j: r[j])(x, i[:4]), i[i]),
        *(lax.dynamic_slice(x, (i[0], i[3], 1), (1, 3, 2)), x[i[0]], jnp.take(x > 0, i, 0)),
        jax.vmap(lambda j: lax.dynamic_slice(x, (j, 1, j), (2, 6, 3)))(i),
    ],
    "scatters": lambda x, i: [
        *(x.at[i].add(1.0), x.at[:, i].max(x), x.at[i, i].min(x[0]), x.at[i[:4]].set(x[::-1])),
        *(x.at[:, i[:3], 1:3].set(0), x.at[i].add(x[0, 0], mode="clip"), x.at[1:3, 2].set(3.0)),
        *(jax.ops.segment_sum(x[0], i, 3), jnp.bincount(i, length=5), x.at[i[:3]].multiply(2.0)),
        *(jax.vmap(lambda r, j: r.at[j].set(0))(x, i[:4]), (x > 0).at[i[0]].set(True)),
        lax.dynamic_update_slice(x, x[:2, :, :2] * 2, (i[3], 0, i[0])),
        jax.vmap(lambda r, j: lax.dynamic_update_slice(r, x[0, :2], (j, 0)))(x, i[:4]),
    ],
    "sorts": lambda x, i: [*lax.top_k(x, 2), *lax.top_k(i, 4), x.sort(0), i.argsort(), (-i).sort()],
    "dots": lambda x, i: [
        *(x @ x.mT, jnp.einsum("abc,dbc->da", x, x), jnp.einsum("abc,abc->ba", x, x), X[0].T @ x),
        *(x @ X[0].T, x[0, 0] @ X[0, 0], jnp.einsum("abc,adc->abd", x, X), jnp.outer(x[0], x[1])),
        jax.image.resize(x, (4, 9, 3), "bilinear"),
    ],
    "pools": lambda x, i: [
        pooled(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME"),
        pooled(x - 3, -jnp.inf, lax.max, (1, 3, 3), (1, 2, 2), [(0, 0), (1, 1), (1, 1)]),
        pooled(x, jnp.inf, lax.min, (2, 1, 2), (1, 1, 1), [(2, 0), (0, 0), (0, 1)]),
        pooled(x[None], 0.0, lax.add, (1, 2, 3, 1), (1, 1, 2, 1), "SAME"),
    ],
    "branches": lambda x, i: [
        lax.cond(i[0] > 0, jnp.sin, jnp.cos, x),
        lax.cond(i[1] > 0, lambda: (x, 1), lambda: (jnp.ones_like(x), i[0])),
        *(lax.switch(i[j], [jnp.sin, jnp.exp, jnp.negative], x) for j in (0, 2, 3)),
        lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    ],
    "loops": lambda x, i: [
        *(counted(x, i), counted(x, -i), jax.vmap(counted)(x, i[:4, None])),
        *(recurrent(x, False), recurrent(x, True), lax.map(jnp.sum, x)),
        lax.fori_loop(0, 7, lambda j, y: lax.cond(j % 2, jnp.sin, jnp.cos, y), x),
    ],
}


@pytest.mark.parametrize(("name", "suffix"), in_both(OPERATIONS, 3))
def test_operations(name, suffix, tmp_path):
    check_export(tmp_path / f"m{suffix}", lambda _, *xs: OPERATIONS[name](*xs), {}, X, INDICES)


def test_symbolic_lengths_follow_the_inputs(tmp_path):
    def fn(_, x):
        rows, length = x.shape[:2]
        halves = x.reshape(rows, 2, length // 2, 5).mean(1) + jnp.arange(length // 2)[:, None]
        steps = lax.scan(lambda h, row: (h + row, h), jnp.zeros((rows, 5)), x.swapaxes(0, 1))
        padded = jnp.pad(x[:, ::-3], [(0, 0), (rows % 3, 1), (0, 0)])
        return halves, steps, padded, x[:, -1] / length, jnp.asarray(X).ravel()[:length], x @ x.mT

    shape = jax.export.symbolic_shape("rows, 2 * half + 2, 5", constraints=["half <= 20"])
    jaxq.export_model(path := tmp_path / "m.onnx", fn, {}, jax.ShapeDtypeStruct(shape, "f4"))
    for x in X, X[:1, :4]:
        for y, expected in zip(run_file(path, x), jax.tree.leaves(fn({}, x)), strict=True):
            np.testing.assert_allclose(y, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_another_primitive_is_named_with_its_line_unless_nothing_needs_it(suffix, tmp_path):
    def fn(_, x):
        return jax.jit(lambda x: (x + 1, jnp.fft.fft(x).real))(x)

    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf" at .*test_operations.py:{line}:.* cannot be exported"):
        jaxq.export_model(tmp_path / f"m{suffix}", fn, {}, X)
    with pytest.raises(ValueError, match=r"^lgamma at .*test_operations.py"):
        jaxq.export_model(tmp_path / f"m{suffix}", lambda _, x: lax.lgamma(x), {}, X)
    assert not list(tmp_path.iterdir())
    check_export(tmp_path / f"m{suffix}", lambda p, x: fn(p, x)[0], {}, X)


def test_a_write_to_a_reference_is_not_dropped(tmp_path):
    def fn(_, x):
        total = jax.new_ref(jnp.zeros_like(X))
        total[...] += x
        return total[...]

    with pytest.raises(ValueError, match="cannot be exported"):
        jaxq.export_model(tmp_path / "m.onnx", fn, {}, jax.ShapeDtypeStruct(X.shape, "f4"))
