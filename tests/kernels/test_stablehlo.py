"""What `jax.export` holds: narrow types, one composite for each weight, and jaxq's own bits."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    FLOATS,
    INTEGERS,
    VARIED,
    assert_close,
    assert_same_bits,
    floats,
    normal,
    sampled,
)

import jaxq
from jaxq._qarray.qarray import layout_of

pytestmark = pytest.mark.unoptimized

COMPOSITE = re.compile(r'composite "jaxq\.dequantize".* : \(tensor<(?:\d+x)*(\w+)>')
# JAX's own masks, as of a gather's bounds, are boolean.
BIT_OPERATION = re.compile(r"stablehlo\.(shift_\w+|(and|or|xor) %.*[<x]u?i(?!1>)\d+>)")
# The format, its type in the composite, and that of the constant.
NATIVE = [
    ("int4-g32", "i4", "i4"),
    ("int8", "i8", "i8"),
    ("mxfp4", "f4E2M1FN", "ui4"),
    ("fp8", "f8E4M3FN", "f8E4M3FN"),
    ("nvfp4", "f4E2M1FN", "ui4"),
    ("mxbfp8", "f8E5M2", "f8E5M2"),
    ("uint4-g32-asym-f16", "ui4", "ui4"),
    ("int2-g16", "i2", "i2"),
    ("nf4-g64", "ui4", "ui4"),
    ("mxint8", "i8", "i8"),
]


def export(fn, *args, **options):
    """The module's text, and a function that runs what was serialized."""
    exported = jax.export.export(jax.jit(fn), **options)(*args)
    return exported.mlir_module(), jax.export.deserialize(exported.serialize()).call


def assert_readable(text, types, loops=0, quantizes=False):
    assert COMPOSITE.findall(text) == types
    assert quantizes or not BIT_OPERATION.search(text)
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"shape_assertion"}
    assert text.count("stablehlo.while") == loops


def large_constants(text, size):
    """The element type of each constant with at least this many entries."""
    found = re.findall(r"stablehlo\.constant .* : tensor<((?:\d+x)+)(\w+)>", text)
    return [kind for shape, kind in found if np.prod(list(map(int, shape.split("x")[:-1]))) >= size]


def assert_same_numbers(actual, expected):
    """The same bits, but for those that tell one NaN from another."""
    assert_same_bits(*(np.where(y != y, y.dtype.type("nan"), y) for y in (actual, expected)))


def test_the_patterns_find_the_bit_operations_of_a_compiled_program():
    q = jaxq.quantize(normal(64, 8), "int4-g32")
    found = BIT_OPERATION.findall(jax.jit(jaxq.dequantize).lower(q).as_text())
    assert {text.split()[0] for text, _ in found} >= {"and", "shift_left"}


@pytest.mark.parametrize(("format", "kind", "constant"), sampled(NATIVE, 4))
def test_a_layer_has_one_composite_of_native_values(format, kind, constant):
    x, q = normal(1, 64), jaxq.quantize(normal(64, 48), format, axis=0)
    text, run = export(lambda x: x @ q, x, platforms=["cpu", "cuda", "rocm"])
    assert_readable(text, [kind])
    assert large_constants(text, q.size // 4) == [constant]
    assert f'format = "{q.format}"' in text
    assert f"block_shape = {list(q.block_shape)}" in text
    assert_close(run(x), x @ floats(q))
    text, run = export(jaxq.matmul, x, q)
    assert_readable(text, [kind])
    assert_close(run(x, q), x @ floats(q))


@pytest.mark.parametrize(
    ("format", "kind"), sampled([("int3-g16", "i4"), ("uint6", "ui8"), ("mxfp6", "f8E4M3FN")], 3)
)
def test_other_widths_are_widened_to_a_native_type(format, kind):
    q = jaxq.quantize(normal(9, 38), format)
    text, run = export(lambda: jaxq.dequantize(q))
    assert_readable(text, [kind])
    assert large_constants(text, q.size) == [kind]
    assert_same_bits(run(), jaxq.dequantize(q))


def random_bits(q, seed=0):
    """Every code, under scales of every size: tiny, huge, zero and NaN."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.frombuffer(rng.bytes(x.nbytes), x.dtype).reshape(x.shape), q)


@pytest.mark.parametrize("format", sampled([*VARIED[::-1], *FLOATS, *INTEGERS[:7]], 11))
@pytest.mark.optimized
def test_the_bits_are_those_of_dequantize(format):
    dtype = ["float32", "bfloat16", "float16"][len(format) % 3]
    q = jaxq.quantize(normal(67, 101).astype(dtype), format, axis=len(format) % 2)
    wild = random_bits(q)
    results = export(lambda wild: jaxq.dequantize((q, wild)), wild)[1](wild)
    for actual, expected in zip(results, jaxq.dequantize((q, wild)), strict=True):
        assert_same_numbers(np.asarray(actual), np.asarray(expected))


@pytest.mark.parametrize("format", sampled(["mxfp4", "mxfp8", "mxint8"], 3))
@pytest.mark.parametrize("scale", [2.0**-127, 2.0**127])
@pytest.mark.optimized
def test_constants_keep_subnormals_and_saturate(format, scale):
    values = np.resize([0, 0.5, -1, 1.5, -2], (2, 32))
    q = jaxq.QArray.from_parts(values, np.full((2, 1), scale), format)
    expected = np.clip(values * scale, *np.array([-1, 1]) * np.finfo("f4").max).astype("f4")
    assert_same_bits(export(lambda: jaxq.dequantize(q))[1](), expected)


@pytest.mark.optimized
def test_offsets_and_scattered_blocks():
    rng = np.random.default_rng(0)
    q = jaxq.QArray.from_parts(
        rng.integers(0, 16, (6, 32)),
        normal(6, 2),
        "uint4-g16-asym",
        offset=normal(6, 2, seed=1),
        group_index=rng.permutation(32) // 16,
    )
    x = normal(32, 3)
    text, run = export(lambda x: (jaxq.dequantize(q), q @ x), x)
    assert_readable(text, ["ui4", "ui4"])
    assert 'operands = ["values", "scale", "offset"]' in text
    assert_same_bits(run(x)[0], jaxq.dequantize(q))
    assert_close(run(x)[1], floats(q) @ x)


@pytest.mark.optimized
def test_a_fixed_point_element_is_scaled_in_two_steps():
    """The product of its unit and this scale is subnormal, and would be flushed."""
    values, scale = np.full((2, 64), 1.5, "f4"), np.full((2, 2), 2.0**-125, "f4")
    q = jaxq.QArray.from_parts(values, scale, "fixed8-g32")
    assert_same_bits(export(jaxq.dequantize, q)[1](q), values * scale[0, 0])


def scattered_over_heads():
    rng = np.random.default_rng(0)
    groups = rng.permutation(32) // 16
    q = jaxq.QArray.from_parts(
        rng.integers(-8, 8, (6, 32)), normal(6, 2), "int4-g16", group_index=groups
    )
    return q.reshape(6, 4, 8), floats(q).reshape(6, 4, 8)


def cast_twice():
    q = jaxq.quantize(normal(6, 4, 8).astype("bfloat16"), "int4", axis=(1, 2))

    def cast(w):
        return w.astype("float16").astype("float32")

    return jaxq.rearrange(cast)(q), cast(np.asarray(jaxq.dequantize(q)))


@pytest.mark.parametrize("make", [scattered_over_heads, cast_twice])
@pytest.mark.optimized
def test_rearranged_weights(make):
    (q, expected), x = make(), normal(3, 4, 8)
    assert layout_of(q).rare_fields
    apply = jaxq.with_qarrays(lambda w, x: (-w, jnp.einsum("ohd,bhd->bo", w, x)))
    for fn, args in ((functools.partial(apply, q), (x,)), (apply, (q, x))):
        text, run = export(fn, *args)
        assert_readable(text, ["i4", "i4"])
        assert_same_bits(run(*args)[0], -expected)
        assert_close(run(*args)[1], np.einsum("ohd,bhd->bo", expected, x))


def convolve(w, x):
    return lax.conv_general_dilated(x, w, [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


def scanned(w, x):
    return lax.scan(lambda x, w: (x @ w, None), x, w)[0]


IDS = np.array([[3, 31, 99], [0, -1, 7]], np.int32)
# The model, its weight's shape and axis, its input, and how many composites it has.
MODELS = {
    "lookup": (lambda w, i: jnp.take(w, i, 0), (40, 64), 1, IDS, 1),
    "convolution": (convolve, (3, 32, 8), (0, 1), normal(2, 5, 32), 1),
    "tied": (lambda w, i: w[i] @ w.T, (40, 64), 1, IDS, 2),
    "transposed": (lambda w, x: x @ w.T, (24, 64), 1, normal(2, 64), 1),
    "heads": (lambda w, x: x @ w.reshape(64, 48), (2, 32, 48), 1, normal(2, 64), 1),
    "layers": (lambda w, x: x @ w[0] @ w[1], (2, 32, 32), 1, normal(2, 32), 2),
    "expert": (lambda w, i: w[i[0, 0]].sum(0), (4, 32, 32), 1, IDS, 1),
    "split": (lambda w, x: x @ jnp.split(w, 2)[1], (64, 32), 0, normal(2, 32), 1),
    "joined": (lambda w, x: x @ jnp.concatenate([w, w], 1), (32, 32), 0, normal(2, 32), 1),
    "elementwise": (lambda w, x: x + w, (24, 64), 1, normal(64), 1),
    "mapped": (lambda w, x: jax.vmap(jnp.dot)(x, w), (2, 32, 48), 1, normal(2, 32), 1),
}


@pytest.mark.parametrize(
    ("name", "format", "kind", "constant"),
    [
        *[(name, *NATIVE[0]) for name in list(MODELS)[:3]],
        *sampled([(name, *NATIVE[0]) for name in list(MODELS)[3:]], 4),
        *sampled([(name, *row) for row in NATIVE[2:4] for name in list(MODELS)[:5]], 10),
    ],
)
def test_weights_that_a_model_moves_stay_narrow(name, format, kind, constant):
    model, shape, axis, x, count = MODELS[name]
    q = jaxq.quantize(normal(*shape), format, axis=axis)
    expected, apply = model(jaxq.dequantize(q), x), jaxq.with_qarrays(model)
    text, run = export(lambda x: apply(q, x), x)
    assert_readable(text, [kind] * count)
    assert set(large_constants(text, q.size // 4)) == {constant}
    assert name != "tied" or len(large_constants(text, q.size)) == 1
    assert_close(run(x), expected)
    text, run = export(apply, q, x)
    assert_readable(text, [kind] * count)
    assert_close(run(q, x), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolutions_kernel_is_written_with_its_window_first(transposed):
    def convolve(w, x):
        return jax.lax.conv(x, w.T if transposed else w, (1,), "SAME")

    w, x = jaxq.quantize(normal(8, 32, 3), "int4", axis=(1, 2)), normal(1, 32, 5)
    w = w.T if transposed else w
    text, call = export(lambda x: jaxq.with_qarrays(convolve)(w, x), x)
    assert_readable(text, ["i4"])
    assert re.search(r"optimization_barrier .*tensor<3x32x8xf32>", text)
    np.testing.assert_allclose(call(x), convolve(jaxq.dequantize(w), x), atol=1e-4)


def test_a_lookup_across_bytes_reads_them_packed():
    q = jaxq.quantize(normal(32, 40), "int4-g32", axis=0)
    text, run = export(lambda i: jaxq.with_qarrays(lambda w: w[i])(q), IDS % 32)
    assert_readable(text, ["i4"])
    assert "tensor<16x40xui8>" in text
    assert not large_constants(text, q.size)
    assert_same_bits(run(IDS % 32), floats(q)[IDS % 32])


def test_a_scanned_stack_has_only_the_models_loop():
    q, x = jaxq.quantize(normal(3, 32, 32), "int4-g16", axis=1), normal(2, 32)
    text, run = export(lambda x: jaxq.with_qarrays(scanned)(q, x), x)
    assert_readable(text, ["i4"], loops=1)
    assert large_constants(text, q.size // 2) == ["ui8"]
    assert_close(run(x), scanned(floats(q), x))


@pytest.mark.parametrize(("format", "kind"), sampled([row[:2] for row in NATIVE[:7]], 4))
def test_quantized_activations(format, kind):
    q, x = jaxq.quantize(normal(64, 24), "int4-g32", axis=0), normal(3, 64)
    apply = jaxq.with_qarrays(lambda w, x: x @ w, activations=format)
    text, run = export(lambda x: apply(q, x), x)
    assert_readable(text, [kind, "i4"], quantizes=True)
    assert large_constants(text, q.size // 2) == ["i4"]
    scaling = {"mxfp4": "even", "mxfp8": "rceil", "mxbfp8": "rceil"}.get(format)
    assert_close(run(x), floats(jaxq.quantize(x, format, scaling=scaling)) @ floats(q))


QUANTIZERS = [
    *(("int8", {}), ("mxfp4", {"scaling": "rceil"}), ("nvfp4", {}), ("uint4-g32-asym-f16", {})),
    *(("fp8", {"scale": 0.37}), ("int4", {"scale": 0.5, "zero_point": 2}), ("mxint8", {})),
    *(("uint8-tensor", {}), ("int2-g16-bf16", {}), ("mxfp8", {})),
    *((name, {}) for name in FLOATS if "float8" in name),
]


@pytest.mark.parametrize(("format", "options"), sampled(QUANTIZERS, 9))
@pytest.mark.optimized
def test_an_exported_quantizer_has_the_same_bits(format, options):
    x = normal(96, 75) * np.exp2(np.linspace(-145, 125, 96, dtype="f4"))[:, None]
    x[40], x[41, :4], x[42, 50] = 0, [np.nan, np.inf, -0.0, -np.inf], -np.nan
    x[43:53] = np.arange(-375, 375).reshape(10, 75) / 8  # ties
    if "tensor" in format:
        x = x[43:53]

    def quantize(x):
        return jax.vmap(lambda x: jaxq.quantize(x, format, **options))(x.reshape(2, -1, 75))

    text, run = export(quantize, x)
    assert_readable(text, [], quantizes=True)
    assert_same_bits(run(x), quantize(x))


def test_symbolic_shapes_leave_a_weights_composite_as_it_is():
    table, w = (
        jaxq.quantize(normal(40, 64), "int4-g32"),
        jaxq.quantize(normal(64, 8), "fp8", axis=0),
    )
    apply = jaxq.with_qarrays(lambda table, w, ids: table[ids] @ w)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32)
    text, run = export(lambda ids: apply(table, w, ids), shape)
    assert_readable(text, ["f8E4M3FN"])
    assert sorted(large_constants(text, w.size)) == ["f8E4M3FN", "i4"]
    assert_close(run(IDS % 40), floats(table)[IDS % 40] @ floats(w))


def test_an_export_has_gradients():
    q, x = jaxq.quantize(normal(64, 8), "int4-g32", axis=0), normal(3, 64)
    exported = jax.export.export(jax.jit(lambda x: jnp.sin(x @ q).sum()))(x)
    run = jax.export.deserialize(exported.serialize(vjp_order=1)).call
    assert_close(jax.grad(run)(x), np.cos(x @ floats(q)) @ floats(q).T)
    assert_readable(exported.vjp().mlir_module(), ["i4", "i4"])


def test_scales_have_gradients_through_an_export():
    q = jaxq.quantize(normal(4, 64), "int4-g32")
    exported = jax.export.export(jax.jit(lambda q: jaxq.dequantize(q).sum()))(q)
    gradient = jax.grad(exported.call, allow_int=True)(q)
    assert_close(gradient.scale, floats(q.values).reshape(4, 2, 32).sum(-1))


def test_mapping_only_the_scales():
    q = jaxq.quantize(normal(4, 64), "int4-g32")

    def scaled(factor):
        return jaxq.dequantize(jax.tree.map(lambda x: x * factor if x is q.scale else x, q))

    factors = np.array([1, 2, 4], "f4")
    text, run = export(jax.vmap(scaled), factors)
    assert_readable(text, ["i4"])
    assert_same_bits(run(factors), factors[:, None, None] * floats(q))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_weight_stays_sharded(kind):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType[kind],))
    w = jax.device_put(normal(64, 64), jax.NamedSharding(mesh, jax.P("x")))
    q = jaxq.quantize(w, "int4-g32")
    exported = jax.export.export(jax.jit(jaxq.dequantize))(q)
    assert COMPOSITE.findall(exported.mlir_module()) == ["i4"]
    assert "all-gather" not in jax.jit(exported.call).lower(q).compile().as_text()
    assert_same_bits(exported.call(q), jaxq.dequantize(q))


def test_naming_xla_changes_nothing_in_an_export():
    q, x = jaxq.quantize(normal(128, 256), "int4-g32", axis=0), normal(1, 128)
    product = jax.jit(lambda x: jaxq.matmul(x, q, implementation="xla"))
    text = jax.export.export(product)(x).mlir_module()
    assert "128x256xi4" in text and "stablehlo.while" not in text
