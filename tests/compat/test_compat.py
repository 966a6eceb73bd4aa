"""What the recorded vectors do not cover."""

import itertools

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import pytest
from support import assert_close, assert_same_bits, floats, is_qarray, normal, sampled, sqnr_db

import jaxq
from jaxq.compat import coreai, rocke
from jaxq.compat.hipdnn import BlockScaleDequantize, BlockScaleQuantize
from jaxq.compat.kleidiai import AsymmLinearQuantizer, SymmLinearQuantizer


def test_coreai_enums():
    for kind in (coreai.DType, coreai.QScheme, coreai.CompressionGranularity):
        assert all(member == member.name.lower() for member in kind)
    assert [member.is_int() for member in coreai.DType] == [True] * 6 + [False] * 4


@pytest.mark.parametrize(
    "granularity", sampled(["per_block", "per_tensor", "per_channel", "per_grouped_channel"], 4)
)
def test_coreai_flax_layouts_are_permutations(granularity):
    def quantize(w, op):
        return coreai.quantize_weight(w, "int4", granularity=granularity, block_size=4, op=op)

    w = normal(8, 12, 3, 2)
    expected = quantize(w, "conv2d").transpose(2, 3, 1, 0)
    assert_same_bits(quantize(w.transpose(2, 3, 1, 0), "flax_conv"), expected)
    assert_same_bits(quantize(w[..., 0, 0].T, "matmul"), quantize(w[..., 0, 0], "linear").T)


def test_coreai_grouped_channels():
    w = normal(8, 12)
    q = coreai.quantize_weight(
        w, "int8", granularity="per_grouped_channel", block_size=4, op="linear"
    )
    halves = [
        coreai.quantize_weight(h, "int8", granularity="per_tensor", op="linear")
        for h in (w[:4], w[4:])
    ]
    assert q.block_shape == (4, 12)
    np.testing.assert_array_equal(q, np.vstack(halves))


@pytest.mark.thorough
@pytest.mark.unoptimized
def test_coreai_on_a_flax_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.Conv(64, (3,))(nn.Embed(40, 64)(ids))
            x = nn.MultiHeadAttention(2, name="attention")(nn.ConvTranspose(64, (3,))(x))
            return nn.Dense(2)(nn.Dense(64)(nn.Dense(40)(x)))

    ids = np.arange(5)[None]
    shapes = jax.eval_shape(Model().init, jax.random.key(0), ids)
    variables = jax.tree.map(lambda x: normal(*x.shape, seed=x.size) / 8, shapes)
    with pytest.warns(UserWarning, match="'params/Dense_1/kernel' is left unquantized"):
        quantized = coreai.quantize_weights(variables, "int4", granularity="per_block")
    leaves = jax.tree.leaves_with_path(quantized["params"], is_qarray)
    assert {path[-2].key: q.block_shape for path, q in leaves if is_qarray(q)} == {
        "Embed_0": (1, 32),
        "Conv_0": (3, 32, 1),
        "Dense_2": (32, 1),
        **dict.fromkeys(["query", "key", "value"], (32, 1, 1)),
        "out": (1, 32, 1),
    }
    expected = jax.jit(Model().apply)(jaxq.dequantize(quantized), ids)
    assert_close(jax.jit(jaxq.with_qarrays(Model().apply))(quantized, ids), expected)


@pytest.mark.unoptimized
def test_coreai_fp4_loses_twice_as_much_as_mx():
    w = normal(256, 256)
    q = coreai.quantize_weight(w, "fp4_e2m1fn", granularity="per_block", op="linear")
    errors = [10 ** (-sqnr_db(w, kept) / 20) for kept in (q, jaxq.quantize(w, "mxfp4"))]
    assert errors == pytest.approx([0.239, 0.115], abs=0.005)


def test_coreai_zeros_and_nan():
    w = np.float16([[0, 0], [1, np.nan], [np.inf, 1]])
    for options in ({"dtype": "int8"}, {"dtype": "fp8_e5m2", "scale_dtype": "fp8_e8m0fnu"}):
        q = coreai.quantize_weight(w, op="linear", **options)
        np.testing.assert_array_equal(q, [[0, 0], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8_e8m0fnu"}, "is a scale_dtype"),
        ({"dtype": "fp8_e5m2", "qscheme": "asymmetric"}, "symmetric only"),
        ({"scale_dtype": "fp8_e8m0fnu"}, "int8 weights take no scale_dtype"),
        ({"dtype": "fp4_e2m1fn", "scale_dtype": "fp8_e8m0fnu"}, "take no scale_dtype"),
        ({"dtype": "fp8_e5m2", "scale_dtype": "fp8_e4m3fn"}, "None or fp8_e8m0fnu"),
        ({"dtype": "fp4_e2m1fn"}, "needs per_block"),
        ({"dtype": "fp4_e2m1fn", "granularity": "per_block", "block_size": 16}, "block_size 32"),
        ({"granularity": "per_block", "block_size": 24}, "24 does not divide axis 1"),
        ({"dtype": "int3"}, "unknown DType 'int3'; choose from int2"),
        ({"op": "dense"}, "unknown op 'dense'"),
        ({"op": "conv2d"}, "wrong rank"),
    ],
)
def test_coreai_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        coreai.quantize_weight(normal(4, 64), **{"dtype": "int8", "op": "linear", **options})


def test_kleidiai_quantizers_are_values():
    make = [SymmLinearQuantizer, SymmLinearQuantizer, AsymmLinearQuantizer]
    dtypes = ["int8", jaxq.dtypes.DType.INT8, np.int8]
    assert (
        len({kind(t, "float32", "current", 1, 0) for kind, t in zip(make, dtypes, strict=True)})
        == 2
    )


def test_kleidiai_ties_vectors_and_odd_rows():
    x = np.float32([7, 0.5, -2.5])
    even, away = (SymmLinearQuantizer("int4", "float32", m, 1, 0) for m in ("current", "tie_away"))
    assert even.pack(even.dynamic_quantize(x)).tolist() == [0x07, 0x0E]
    assert away.pack(away.dynamic_quantize(x)).tolist() == [0x17, 0x0D]


@pytest.mark.parametrize("kind", [SymmLinearQuantizer, AsymmLinearQuantizer])
def test_kleidiai_never_hides_nan(kind):
    quantizer, x = kind("int8", "float32", "current", 1, 0), np.float32([[np.nan, 1], [0, 0]])
    qinfo = quantizer.determine_qinfo(np.ones((2, 2)))
    for q in (quantizer.dynamic_quantize(x), quantizer.quantize(x, qinfo)):
        np.testing.assert_array_equal(q, [[np.nan, np.nan], [0, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SymmLinearQuantizer("fp8", "float32", "current", 1, 0), "choose from int8"),
        (lambda: SymmLinearQuantizer("int8", "float32", "even", 1, 0), "current, tie_away"),
        (lambda: SymmLinearQuantizer("int8", "float32", "current", -1, 0), "block_height"),
        (lambda: AsymmLinearQuantizer("int4", "float32", "current", 1, 0), "no qdata_dtype 'int4'"),
        (
            lambda: SymmLinearQuantizer("int8", "f32", "current", 1, 0).dynamic_quantize(
                normal(2, 2, 2)
            ),
            "matrices",
        ),
        (
            lambda: AsymmLinearQuantizer("int8", "f32", "current", 1, 0).quantize(
                normal(2, 2), (normal(2, 1),)
            ),
            "a zero point",
        ),
    ],
)
def test_kleidiai_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    sampled(
        itertools.product(
            ["int8", "uint8", "float8_e4m3fnuz", "float6_e2m3fn"],
            ["float32", "bfloat16", "float16", "float8_e8m0fnu"],
        ),
        5,
    ),
)
def test_hipdnn_follows_its_reference_formula(dtype, scale_dtype):
    info = (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype)
    low, high = float(info.min), float(info.max)
    x = normal(300, 4, 8) * np.float32(2.0 ** np.linspace(-100, 100, 300))[:, None, None]
    x[:3] = np.float32([0, high, np.nextafter(np.float32(high), np.inf)])[:, None, None]
    quotient = np.abs(x).max(-1, keepdims=True).astype(np.float64) / high
    limits = ml_dtypes.finfo(scale_dtype)
    quotient = np.clip(quotient, max(float(limits.min), 0), float(limits.max))
    step = np.maximum(
        2.0 ** (np.frexp(quotient)[1] - 1 - limits.nmant), float(limits.smallest_subnormal)
    )
    expected_scale = floats(np.ceil(quotient / step) * step)
    scaled = np.clip(x / np.where(expected_scale == 0, 1, expected_scale), low, high)
    expected = np.rint(scaled) if "int" in dtype else floats(scaled.astype(dtype))

    y, scale = BlockScaleQuantize(8)(x, dtype, scale_dtype)
    assert scale.dtype == scale_dtype
    np.testing.assert_array_equal(floats(scale), expected_scale)
    np.testing.assert_array_equal(floats(y), expected)
    np.testing.assert_array_equal(BlockScaleDequantize(8)(y, scale), expected * expected_scale)


def test_hipdnn_own_example():
    y, _ = BlockScaleQuantize(2)(np.float32([1, 2, 30, 100]), "int8", "float32")
    assert y.tolist() == [63, 127, 38, 127]


@pytest.mark.parametrize(
    ("format", "transpose"),
    sampled(itertools.product(["mxfp4", "mxfp8", "mxbfp8", "mxfp6"], [True, False]), 8),
)
def test_hipdnn_mx_and_memory_order(format, transpose):
    x, order = normal(2, 64, 3, 5), (2, 3, 0, 1) if transpose else (0, 1, 2, 3)
    q = jaxq.quantize(x, format, axis=1, scaling="rceil")
    y, scale = BlockScaleQuantize(32, 1, transpose)(x, format)
    assert_same_bits([y, scale], [np.asarray(a).transpose(order) for a in (q.values, q.scale)])
    np.testing.assert_array_equal(BlockScaleDequantize(32, 1, transpose)(y, scale), q)


def test_hipdnn_ops_are_values():
    ops = [
        BlockScaleQuantize(*a) for a in [(32,), (32, None, False), (32, 0), (32, 0, True), (16,)]
    ]
    assert len(set(ops)) == 4
    assert ops[0] != BlockScaleDequantize(32)


@pytest.mark.parametrize(
    ("attributes", "x", "dtype", "message"),
    [
        ((0,), np.ones(4), "mxfp8", "positive"),
        ((2, -1), np.ones(4), "mxfp8", "axis must be an int from 0"),
        ((2, 1), np.ones(4), "mxfp8", "no axis 1"),
        ((1,), np.ones(()), "mxfp8", "no axis 0"),
        ((3,), np.ones(4), "mxfp8", "3 does not divide"),
        ((2,), np.float32([1, np.inf]), "mxfp8", "NaN or Inf"),
        ((2,), np.ones(4), "nvfp4", "hipDNN has no nvfp4"),
        ((2,), np.ones(4), "nf4", "hipDNN has no nf4"),
    ],
)
def test_hipdnn_refusals(attributes, x, dtype, message):
    with pytest.raises(ValueError, match=message):
        BlockScaleQuantize(*attributes)(x, dtype)


@pytest.mark.parametrize(
    ("names", "dtype", "largest"),
    [
        (["i8", "int8"], "int8", 127),
        (["fp8e4m3", "fp8", "fp8_e4m3"], "float8_e4m3fn", 448),
        (["bf8e5m2", "bf8", "fp8_e5m2"], "float8_e5m2", 57344),
    ],
)
def test_rocke(names, dtype, largest):
    assert all(rocke.quant_dtype(name) is jaxq.dtypes.DType(dtype) for name in names)
    assert {jaxq.Format.parse(name).element for name in names} == {dtype}
    x, inv_scale = np.append(normal(5000), np.float32([np.inf, -np.inf])), np.float32(largest / 2.3)
    clipped = np.clip(x * inv_scale, -largest, largest)
    q = rocke.quantize(x, inv_scale, names[0])
    assert_same_bits(q, (np.rint(clipped) if dtype == "int8" else clipped).astype(dtype))
    assert_same_bits(rocke.dequantize(q, 0.3), floats(q) * np.float32(0.3))
    np.testing.assert_array_equal(
        floats(rocke.quantize(np.nan, 1, names[0])), -127 if dtype == "int8" else np.nan
    )


@pytest.mark.parametrize("name", ["x", "FP8", None])
def test_rockes_error(name):
    with pytest.raises(ValueError, match="unsupported") as caught:
        rocke.quant_dtype(name)
    assert str(caught.value) == (
        f"unsupported quant dtype {name!r}; expected one of "
        "['bf8', 'bf8e5m2', 'fp8', 'fp8_e4m3', 'fp8_e5m2', 'fp8e4m3', 'i8', 'int8']"
    )


@pytest.mark.parametrize("format", ["int8", "nvfp4", "int4-asym", "uint4"])
def test_kleidiai_packs_only_its_own_element(format):
    quantizer = SymmLinearQuantizer("int4", "float32", "current", 1, 0)
    with pytest.raises(ValueError, match="packs int4"):
        quantizer.pack(jax.eval_shape(lambda x: jaxq.quantize(x, format), normal(2, 32)))


def test_coreais_symmetric_integers_load_again(tmp_path):
    tree = {"w": coreai.quantize_weight(normal(4, 32), op="embedding", dtype="int4")}
    jaxq.save(tmp_path / "w", tree)
    assert_same_bits(jaxq.load(tmp_path / "w"), tree)
