"""Low-rank sums, and `like=`. The reference is the same function of the dequantized weight."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    VARIED,
    assert_close,
    assert_same_bits,
    block_errors,
    normal,
    sampled,
    temporary_bytes,
)

import jaxq
from jaxq._qarray.qarray import with_transforms
from jaxq._qarray.transforms import ActOrder, Smoothing

pytestmark = pytest.mark.unoptimized

W, X = jnp.asarray(normal(64, 48)), jnp.asarray(normal(3, 64, seed=1))
AB = jnp.asarray(normal(64, 2, seed=2)), jnp.asarray(normal(2, 48, seed=3))


def by_layer(x, w, a, b):
    layers = jnp.stack([w, w]) + jnp.stack([a, 2 * a]) @ jnp.stack([b, b])
    return lax.map(lambda w: x @ w, layers)


SUMS = {
    "plain": lambda x, w, a, b: x @ (w + a @ b),
    "scaled": lambda x, w, a, b: x @ (0.5 * (a @ b) / 4 + w),
    "subtracted": lambda x, w, a, b: x @ (w - a @ b),
    "two adapters": lambda x, w, a, b: x @ (w + a @ b + a**2 @ b),
    "transposed": lambda x, w, a, b: (w.T + (a @ b).T) @ x.T,
    "heads": lambda x, w, a, b: jnp.einsum("bi,ihd->bhd", x, (w + a @ b).reshape(64, 4, 12)),
    "reshaped": lambda x, w, a, b: jnp.tensordot(
        x, w.reshape(64, 4, 12) + (a @ b).reshape(64, 4, 12), 1
    ),
    "sliced": lambda x, w, a, b: x @ (w + a @ b)[:, 8:40],
    "looked up": lambda x, w, a, b: (w + a @ b).T[jnp.array([3, 40])] * x[0],
    "in a call": lambda x, w, a, b: jax.jit(jnp.dot)(x, jax.jit(jnp.add)(w, a @ b)),
    "remat": jax.checkpoint(lambda x, w, a, b: jnp.sin(x @ (w + a @ b))),
    "in a scan": lambda x, w, a, b: lax.map(lambda a: x @ (w + a @ b), jnp.stack([a, -a])),
    "before a scan": by_layer,
}


def with_gradients(fn):
    return jax.value_and_grad(lambda *args: jnp.cos(fn(*args) / 64).sum(), (0, 2, 3))


def largest_float(jaxpr):
    """The size of the largest float array that is made outside a quantized product."""
    sizes = [0]
    for eqn in jaxpr.eqns:
        sizes += [y.aval.size for y in eqn.outvars if y.aval.dtype == "float32"]
        sizes += map(largest_float, jax.extend.core.jaxprs_in_params(eqn.params))
    return max(sizes)


@pytest.mark.parametrize("format", sampled(["nf4-g16", "int8", "int4-g16-h16"], 3))
@pytest.mark.parametrize("name", sampled(SUMS))
def test_neither_pass_forms_the_sum(name, format):
    q, run = jaxq.quantize(W, format, axis=0), with_gradients(jaxq.with_qarrays(SUMS[name]))
    expected = jax.jit(with_gradients(SUMS[name]))(X, jaxq.dequantize(q), *AB)
    assert_close(jax.jit(run)(X, q, *AB), expected, 2e-4)
    assert_close(jax.jit(jaxq.with_qarrays(with_gradients(SUMS[name])))(X, q, *AB), expected, 2e-4)
    if not q.format.rotation:
        assert largest_float(jax.make_jaxpr(run)(X, q, *AB).jaxpr) < W.size / 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, a, b: w + a @ b,
        lambda x, w, a, b: x @ (w + jnp.tanh(a @ b)),
        lambda x, w, a, b: x @ (w + (a @ b) * jnp.arange(W.size).reshape(W.shape)),
        lambda x, w, a, b: x @ (a @ b - w) + x @ (a @ b),
        lambda x, w, a, b: x @ (w + (a @ b).reshape(48, 64).T),
        lambda x, w, a, b: x @ (w + (a @ b).astype("int32")),
        lambda x, w, a, b: x @ (v := w + a @ b) / jnp.linalg.norm(v, axis=0),
    ],
)
def test_other_sums_are_floats(fn):
    q = jaxq.quantize(W, "int4-g16", axis=0)
    assert_close(jax.jit(jaxq.with_qarrays(fn))(X, q, *AB), fn(X, jaxq.dequantize(q), *AB))
    inside, expected = jaxq.with_qarrays(with_gradients(fn)), with_gradients(fn)
    assert_close(jax.jit(inside)(X, q, *AB), jax.jit(expected)(X, jaxq.dequantize(q), *AB), 1e-2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p: X[:, :48] @ (p["proj"] + p["lora"]["a"] @ p["lora"]["b"]).T,
        lambda p: X[:, :48] @ p["proj"].T + X @ p["lora"]["a"] @ p["lora"]["b"] @ W.T,
    ],
)
def test_a_trace_finds_the_base_and_leaves_the_adapters(fn):
    tree = {"proj": W, "lora": dict(zip("ab", AB, strict=True))}
    expected = tree | {"proj": jaxq.quantize(W, "int4-g16", axis=1)}
    assert_same_bits(jaxq.quantize_tree(tree, "int4-g16", trace=fn), expected)


def test_an_adapter_sees_activations_that_are_not_rounded():
    q, (a, b) = jaxq.quantize(W, "int8", axis=0), AB
    y = jaxq.with_qarrays(SUMS["plain"], activations="int4")(X, q, a, b)
    assert_close(y, jaxq.fake_quantize(X, "int4") @ jaxq.dequantize(q) + X @ a @ b)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_step_needs_little_memory(dtype, inside):
    q = jax.eval_shape(lambda: jaxq.quantize(jnp.zeros((2048, 2048), dtype), "nf4-g64", axis=0))
    x, a, b = (jnp.ones(shape, dtype) for shape in [(4, 2048), (2048, 8), (8, 2048)])
    wrappers = with_gradients, jaxq.with_qarrays
    outer, inner = wrappers[::-1] if inside else wrappers
    assert temporary_bytes(outer(inner(SUMS["plain"])), x, q, a, b) < 4e6


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_weight_stays_where_it_is(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("m",), (jax.sharding.AxisType[kind],))):
        w, b = (jax.device_put(x, jax.P(None, "m")) for x in (W, AB[1]))
        q, run = (
            jaxq.quantize(w, "nf4-g16", axis=0),
            with_gradients(jaxq.with_qarrays(SUMS["plain"])),
        )
        compiled = jax.jit(run).lower(X, q, AB[0], b).compile()
        result = compiled(X, q, AB[0], b)
    assert_close(result, with_gradients(SUMS["plain"])(X, np.asarray(q), *AB), 2e-4)
    assert not re.findall(r"(u8\S+|f32\[64,48\]\S*) all-", compiled.as_text())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", sampled([*VARIED, "int4-g16-h16", "lut2-g16", "int8-h16"], 5))
def test_like_is_as_the_format_and_axis(format, axis):
    like = jaxq.quantize(jnp.full((2, *W.shape), jnp.nan, "bfloat16"), format, axis=axis + 1)
    w = jnp.stack([W, 8 * W]).astype("bfloat16")
    assert_same_bits(jaxq.quantize(w, like=like), jaxq.quantize(w, format, axis=axis + 1))


@pytest.mark.parametrize("format", sampled(["int4-g16", "lut3-g16", "uint4-g16-asym", "nvfp4"]))
def test_like_keeps_scales_that_fit_better(format):
    base = jaxq.quantize(W, format, axis=0, scaling="mse")
    exact = jaxq.dequantize(base)
    assert_close(jaxq.dequantize(jaxq.quantize(exact, like=base)), exact, 1e-6)
    changed = exact.at[:16].multiply(3)
    errors = (
        block_errors(changed, q)
        for q in (jaxq.quantize(changed, like=base), jaxq.quantize(changed, format, axis=0))
    )
    assert next(errors).sum() <= next(errors).sum()


def test_like_keeps_smoothing_and_act_order():
    order = np.random.default_rng(0).permutation(64).astype("i4")[:, None]
    transforms = Smoothing(jnp.exp2(order % 4.0)), ActOrder(jnp.asarray(order), (-2,))
    like = with_transforms(jaxq.quantize(W, "int4-g16-bf16", axis=0), *transforms)
    assert_same_bits(jaxq.quantize(jaxq.dequantize(like), like=like), like)


def test_a_tree_is_merged_as_its_base_was():
    tree = {"a": {"kernel": W, "bias": W[0]}, "b": {"kernel": W.T}, "c": {"kernel": W}}
    rules = [jaxq.Rule("a/*", "nvfp4"), jaxq.Rule("b/*", "int4-g16", axis=1)]
    merged = jax.tree.map(lambda x: 1e3 * jnp.sin(x), tree)
    result = jaxq.quantize_tree(merged, like=jaxq.quantize_tree(tree, rules))
    assert_same_bits(result, jaxq.quantize_tree(merged, rules))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: jaxq.quantize(W), "needs a format"),
        (lambda q: jaxq.quantize(W, "int8", like=q), "only like="),
        (lambda q: jaxq.quantize(W.T, like=q), r"shape \(48, 64\)"),
        (lambda q: jaxq.quantize(W, like=W), "must be a QArray"),
        (lambda q: jaxq.quantize_tree({"a": W}), "needs rules"),
        (lambda q: jaxq.quantize_tree({"a": W}, "int8", like={"a": q}), "drop rules"),
        (lambda q: jaxq.quantize_tree({"a": W}, like={"a": W}), "holds no QArray"),
        (lambda q: jaxq.quantize_tree({"a": W}, like={"b": q}), "QArrays at 'b'"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jaxq.quantize(W, "int8"))
