"""jaxq against the recorded output of other systems, eagerly and under jit."""

import functools
import json
import pathlib

import jax
import numpy as np
import pytest
from support import assert_same_bits, floats, sampled, spread

import jaxq
from jaxq.compat import coreai, kleidiai

DATA = pathlib.Path(__file__).parents[1] / "data"
CASES = json.loads((DATA / "vectors.json").read_text())
with np.load(DATA / "vectors.npz") as archive:
    ARRAYS = dict(archive)


def cases(*systems, every):
    chosen = [case for case in CASES if case["system"] in systems]
    assert chosen
    return pytest.mark.parametrize(
        "case", sampled(chosen, every), ids=[case["id"] for case in chosen]
    )


def check(case, quantize, skip=None):
    """`skip(q)` gives a grid of the blocks in which the system is known to differ."""
    x = ARRAYS[case["x"]]
    q = quantize(x)
    assert_same_bits(jax.jit(quantize)(x), q)
    assert q.block_shape == tuple(case["block"])
    blocks = np.ones(q.scale.shape, bool) if skip is None else ~skip(q)
    assert blocks.any()
    for name, actual, where in [
        ("codes", q.values, spread(blocks, q)),
        ("dequantized", q, spread(blocks, q)),
        ("scale", q.scale, blocks),
        ("zero_point", q.zero_point, blocks),
        ("tensor_scale", q.tensor_scale, ...),
    ]:
        if case.get(name):
            np.testing.assert_array_equal(floats(actual)[where], ARRAYS[case[name]][where], name)
    return q


def stored_bytes(q):
    return np.asarray(jax.tree.leaves(q)[0]).view(np.uint8)


@cases("coreai_opt.quantize_weights", every=22)
def test_coreai(case):
    options = dict(case["params"])
    op, dtype = options.pop("consumer"), options.pop("weight_dtype")
    check(case, lambda x: coreai.quantize_weight(x.astype(dtype), op=op, **options))


@cases("kleidiai.SymmLinearQuantizer", "kleidiai.AsymmLinearQuantizer", every=13)
def test_kleidiai(case):
    params = case["params"]
    quantizer = getattr(kleidiai, case["system"].split(".")[1])(
        {"I8": "int8", "I4": "int4", "U4": "uint4"}[params["qdata_dtype"]],
        "float32",
        params["qdata_round_mode"].lower(),
        params["block_height"],
        params["block_width"],
    )
    if params["method"] == "dynamic_quantize":
        q = check(case, quantizer.dynamic_quantize)
    else:
        q = check(case, lambda x: quantizer.quantize(x, quantizer.determine_qinfo(x)))
    np.testing.assert_array_equal(quantizer.dequantize(q), ARRAYS[case["dequantized"]])
    if case.get("packed"):
        np.testing.assert_array_equal(quantizer.pack(q), ARRAYS[case["packed"]])


@cases("kleidiai.quantize_symmetric_per_block_dynamic", every=7)
def test_kleidiai_16_bit_scales(case):
    params = case["params"]
    scale_dtype = {"BF16": "bfloat16", "FP16": "float16"}[params["qscale_dtype"]]
    quantizer = kleidiai.SymmLinearQuantizer(
        f"int{params['qdata_dtype'][-1]}", scale_dtype, "current", 1, params["quant_width"]
    )
    check(case, quantizer.dynamic_quantize)


@cases("gfloat.quantize_block", every=23)
def test_ocp_mx(case):
    format = case["params"]["fi"].removeprefix("format_info_").removesuffix("_e2m1")
    check(case, functools.partial(jaxq.quantize, format=format))


@cases("torchao.to_mx", every=11)
def test_torchao_mx(case):
    element, rule = case["params"]["elem_dtype"].removesuffix("_x2"), case["params"]["scaling_mode"]
    x, theirs = ARRAYS[case["x"]], ARRAYS[case["scale"]]
    amax = np.abs(x.astype(np.float64)).reshape(*theirs.shape, 32).max(-1)

    def known_faults(q):
        spoiled = ~np.isfinite(amax)
        assert np.isnan(floats(q.scale)[spoiled]).all()
        lowest_scale = (theirs == 2.0**-127) & (amax > 0)
        overflows = np.isinf(ARRAYS[case["dequantized"]]).reshape(*theirs.shape, 32).any(-1)
        # A rounded logarithm gives a scale that is too small for the block.
        largest = floats(jaxq.quantize(np.inf, element, scale=1.0))
        rounded_log = (rule == "RCEIL") & (amax / largest > theirs) & ~spoiled & ~lowest_scale
        np.testing.assert_array_equal(floats(q.scale)[rounded_log], 2 * theirs[rounded_log])
        assert case["special"] or not (spoiled | lowest_scale | overflows).any()
        assert case["input"] == "edges" or not rounded_log.any()
        return spoiled | lowest_scale | overflows | rounded_log

    format = f"{element}-g32-e8m0"
    q = check(case, lambda x: jaxq.quantize(x, format, scaling=rule.lower()), known_faults)
    if case.get("packed") and "fp6" not in element and not known_faults(q).any():
        np.testing.assert_array_equal(stored_bytes(q), ARRAYS[case["packed"]])
    if case.get("swizzled_scale"):
        swizzled = np.asarray(jaxq.swizzle_scales(q.scale)).view(np.uint8)
        np.testing.assert_array_equal(swizzled, ARRAYS[case["swizzled_scale"]].ravel())


@cases("torchao.NVFP4Tensor", every=11)
def test_torchao_nvfp4(case):
    format = "nvfp4" if case["params"]["per_tensor_scale"] else "fp4-g16-e4m3"
    if case["special"]:  # all zeros, which torchao turns into NaN
        np.testing.assert_array_equal(jaxq.quantize(ARRAYS[case["x"]], format), 0)
    else:
        q = check(case, functools.partial(jaxq.quantize, format=format))
        if case.get("packed"):
            np.testing.assert_array_equal(stored_bytes(q), ARRAYS[case["packed"]])


@cases("bitsandbytes.quantize_4bit", every=4)
def test_bitsandbytes_nf4(case):
    check(case, functools.partial(jaxq.quantize, format=f"nf4-g{case['params']['blocksize']}"))


@cases("onnxruntime.QuantizeLinear", every=13)
def test_onnx(case):
    element = case["params"]["output_dtype"].lower().replace("float8", "float8_")
    format = jaxq.Format(element, block=case["block"][::-1])
    given = {name: ARRAYS[case[name]] for name in ("scale", "zero_point") if case[name]}
    q = check(case, lambda x: jaxq.quantize(x, format, **given))
    traced = jax.jit(lambda x, given: jaxq.quantize(x, format, **given))(ARRAYS[case["x"]], given)
    assert_same_bits(traced, q)
