"""Products that share their activations are one native call, with the bits of separate ones."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_bits, needs_native, normal, sampled

import jaxq
from jaxq._interpreter import shared_inputs
from jaxq._kernels import native

pytestmark = [needs_native, pytest.mark.optimized]


def calls_in(compiled):
    return compiled.as_text().count(f'custom_call_target="{native.TARGET}"')


def products_in(compiled):
    calls = (line for line in compiled.as_text().splitlines() if f'"{native.TARGET}"' in line)
    return sum(line.partition("custom-call(")[0].count("f32[") for line in calls)


def check(fn, *args, calls, **options):
    def compiled():
        return jax.jit(jaxq.with_qarrays(fn, **options)).lower(*args).compile()

    together = compiled()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_inputs, "_MOST_PRODUCTS", 1)
        apart = compiled()
    assert calls_in(together) == calls
    assert products_in(together) == products_in(apart)  # none is computed twice
    assert_same_bits(together(*args), apart(*args))
    return together


def weights(format="int4-g32", dtype="float32", lead=(), widths=(256, 64, 70)):
    floats = {name: normal(*lead, 256, n, seed=n) for name, n in zip("kqv", widths, strict=True)}
    return {name: jaxq.quantize(w.astype(dtype), format, axis=-2) for name, w in floats.items()}


def project(w, x):
    return [x @ w[name] for name in w]


def in_a_loop(w, x):
    return lax.scan(lambda _, x: (None, project(w, x)), None, jnp.stack([x, -x]))[1]


@pytest.mark.parametrize("fn", sampled([in_a_loop, project]))
@pytest.mark.parametrize(
    ("format", "activations", "dtype", "rows", "calls"),
    sampled(
        [
            ("int4-g64-h64", "int8-g64", "bfloat16", 1, 1),
            ("nvfp4", None, "float32", 2, 1),
            ("int4-g32", "mxfp4", "float32", 4, 3),
            ("int4-g32", "int8-g32", "float32", 300, 1),
            ("lut4-g64", "int8", "bfloat16", 3, 1),
            ("mxfp4-h32", None, "float32", 20, 1),
            ("int4-g64-h64", None, "float16", 1, 1),
            ("int4-g64-h64", "int8", "float16", 1, 1),
            ("uint4-g32-asym", "uint8-asym", "float32", 1, 3),
        ],
        3,
    ),
)
def test_formats(fn, format, activations, dtype, rows, calls):
    x = normal(rows, 256).astype(dtype)
    check(fn, weights(format, dtype), x, calls=calls, activations=activations)


def test_flax_attention_in_bfloat16_copies_no_weight():
    model, x = nn.MultiHeadAttention(4, dtype="bfloat16"), normal(1, 2, 512)
    q = jaxq.quantize_tree(jax.jit(model.init)(jax.random.key(0), x), "int4-g32")
    run = check(model.apply, q, x, calls=2)
    assert run.memory_analysis().temp_size_in_bytes < 512 * 512 / 2


def step(x, w):
    return jnp.tanh(jnp.concatenate(project(w, x), -1)[:, 100:356] / 9), None


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: lax.scan(step, x, w)[0],
        lambda w, x: [x @ each[(x[0, 0] > 0).astype(int)] for each in w.values()],
        lambda w, x: [each[1].T @ x[0] for each in w.values()],
    ],
    ids=["scan", "index", "transposed"],
)
def test_layers_of_stacks(fn):
    check(fn, weights(lead=[3]), normal(2, 256), calls=1, activations="int8-g32")


def test_what_differs_stays_apart():
    x, w = normal(2, 256), weights()
    check(project, w | {"k": weights("int8")["k"]}, x, calls=3)
    check(project, w, x, calls=3, activations=[jaxq.Rule("k", None), "int8"])
    check(lambda w, x: project(w, x)[0], w, x, calls=1)
    check(project, weights(widths=(1024, 64, 64)), x, calls=2)
    check(lambda w, x: [x @ w["k"], x @ w["k"] @ w["q"]], w, x, calls=2)


def test_transformations():
    x, w = normal(3, 2, 256), weights()
    run, floats = jaxq.with_qarrays(project), jaxq.dequantize(w)
    rounding = jaxq.with_qarrays(project, activations="int8")
    mapped = jax.jit(jax.vmap(run, (None, 0))).lower(w, x).compile()
    assert calls_in(mapped) == 1
    assert_close(mapped(w, x), project(floats, x))

    stacked, axes = w | {"k": weights(lead=[3])["k"]}, ({"q": None, "k": 0, "v": None}, None)
    expected = jax.vmap(project, axes)(jaxq.dequantize(stacked), x)
    assert_close(jax.jit(jax.vmap(run, axes))(stacked, x), expected)

    def gradient(fn, w):
        return jax.jit(jax.grad(lambda x: sum(y.sum() for y in fn(w, x))))(x)

    assert_close([gradient(run, w), gradient(rounding, w)], [gradient(project, floats)] * 2)
    transposed = jax.linear_transpose(functools.partial(jax.jit(run), w), x)
    assert_close(transposed(list(map(np.ones_like, run(w, x))))[0], gradient(project, floats))


def test_a_derivative_in_one_sibling_leaves_the_others_at_zero():
    x, w = normal(2, 256), weights()

    def scaled(scale):
        k = jax.tree.map(lambda leaf: leaf * scale if leaf.dtype.kind == "f" else leaf, w["k"])
        return jaxq.with_qarrays(project)(w | {"k": k}, x)

    ys, changes = jax.jit(lambda: jax.jvp(scaled, (1.0,), (1.0,)))()
    assert_close(changes, [y * (name == "k") for name, y in zip(w, ys, strict=True)])
