import gfloat
import gfloat.formats
import jax
import numpy as np
import pytest
from support import FLOATS, INTEGERS, VARIED, assert_same_bits, floats, normal, sampled

import jaxq
from jaxq.compat import coreai, hipdnn, kleidiai, rocke


@pytest.mark.parametrize(
    "name",
    sampled(["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8"], 5),
)
def test_mx_equals_gfloat_at_every_magnitude(name):
    x = (normal(92, 32) * 2.0 ** np.arange(-150, 126, 3)[:, None]).astype(np.float32)
    info = getattr(gfloat.formats, f"format_info_{name}")
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in np.float64(x)
    ]
    np.testing.assert_array_equal(jaxq.quantize(x, name.removesuffix("_e2m1")), expected)


@pytest.mark.parametrize("format", sampled(["int3-asym", *INTEGERS, "nf4", "fixed8", *FLOATS], 19))
def test_stochastic_rounding_is_unbiased(format):
    row = np.float32([1, -1, 0.83, 0.3, -0.55, -0.021, 1e-3, 0])
    x, draws = np.tile(row, (20_000, 1)), 20_000
    rounded = floats(jaxq.quantize(x, format, rounding="stochastic", key=jax.random.key(0)))
    if format.endswith("asym"):  # the zero point's rounding moves an end out of range
        row, rounded = row[2:], rounded[:, 2:]
    assert all(len(np.unique(column)) <= 2 for column in rounded.T)
    error = np.abs(rounded.mean(0, dtype=np.float64) - row)
    assert (error <= 5 * rounded.std(0) / draws**0.5 + 1e-6).all()


def test_swizzle_follows_its_formula_and_inverts():
    grid = np.random.default_rng(0).integers(0, 256, (2, 200, 7), np.uint8)
    r, c = np.indices((200, 7))
    expected = np.zeros((2, 256 * 8), np.uint8)
    expected[:, 512 * (r // 128 * 2 + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = grid
    scale = grid.view("float8_e8m0fnu")
    swizzled = jax.jit(jaxq.swizzle_scales)(scale)
    assert_same_bits(swizzled, expected.view(scale.dtype))
    assert_same_bits(jaxq.unswizzle_scales(swizzled, scale.shape), scale)
    with pytest.raises(ValueError, match="has 512 bytes, got 2048"):
        jaxq.unswizzle_scales(swizzled, (2, 2))
    with pytest.raises(ValueError, match="float32"):
        jaxq.swizzle_scales(normal(4, 4))


COMPAT = {
    "coreai": lambda x: coreai.quantize_weight(x, "uint4", qscheme="asymmetric", op="linear"),
    "coreai fp4": lambda x: coreai.quantize_weight(
        x, "fp4_e2m1fn", granularity="per_block", op="linear"
    ),
    "kleidiai": kleidiai.SymmLinearQuantizer("int4", "float32", "current", 2, 24).dynamic_quantize,
    "kleidiai asymm": kleidiai.AsymmLinearQuantizer(
        "int8", "float32", "tie_away", 1, 0
    ).dynamic_quantize,
    "hipdnn": lambda x: hipdnn.BlockScaleQuantize(32)(x, "mxfp4"),
    "hipdnn f16": lambda x: hipdnn.BlockScaleQuantize(8, 0, True)(x, "int8", "float16"),
    "rocke": lambda x: rocke.quantize(x, 3.7, "fp8"),
}


@pytest.mark.parametrize("name", sampled([*COMPAT, *VARIED], 10))
def test_exported_quantizers_serialize_and_give_equal_bits(name):
    quantize, x = COMPAT.get(name, lambda x: jaxq.quantize(x, name)), normal(64, 96)
    exported = jax.export.export(jax.jit(quantize), platforms=["cpu", "cuda", "tpu"])(x)
    assert "custom_call" not in exported.mlir_module()
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(x), quantize(x))


@pytest.mark.parametrize("name", sampled(COMPAT, 5))
def test_compat_quantizers_map(name):
    x = normal(2, 64, 96)
    each = jax.tree.map(lambda *leaves: np.stack(leaves), *map(COMPAT[name], x))
    assert_same_bits(jax.vmap(COMPAT[name])(x), each)
