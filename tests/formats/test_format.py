import itertools

import jax.numpy as jnp
import pytest
from support import FLOATS, INTEGERS

from jaxq import Format


def test_every_format_survives_its_string():
    blocks = [(0, 1), (0, 0), (32, 1), (128, 128), (0, 4), (16, 0), (1, 1)]
    scales = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu"]
    formats = {
        Format(element, block=block, scale_dtype=scale, asymmetric=asym, two_level=two)
        for element, block, scale, asym, two in itertools.product(
            [*INTEGERS, *FLOATS, "nf4"], blocks, scales, (False, True), (False, True)
        )
        if not (asym and (element not in INTEGERS or "e8m0" in scale))
        and not (two and "e4m3" not in scale)
    }
    assert len({str(format) for format in formats}) == len(formats) == 1694
    assert all(Format.parse(str(format)) == format for format in formats)


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("mxfp4", "fp4-g32-e8m0"),
        ("nvfp4", "fp4-g16-e4m3-2level"),
        ("mxbfp8", "mxfp8_e5m2"),
        ("mxfp6", "mxfp6_e2m3"),
        (" INT4-G32-BF16\n", "int4-g32x1-bf16"),
        ("fp8", "float8_e4m3fn-f32"),
        ("fp8_e4m3", "fp8e4m3"),
    ],
)
def test_spellings(text, same):
    assert Format.parse(text) == Format.parse(same)


def test_full_dtype_names_stay_literal():
    assert Format.parse("float8_e4m3") != Format.parse("fp8_e4m3")


def test_takes_dtypes_and_lists():
    format = Format(jnp.int4, block=[32, 1], scale_dtype=jnp.bfloat16)
    assert {format} == {Format.parse("int4-g32-bf16")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mxpf4", r"'mxpf4' \(did you mean 'mxfp4'\?\).*nvfp4.*int1\.\.int8"),
        ("int9", "unknown format 'int9'"),
        ("", "unknown format ''"),
        ("int4-bf16-g32", "unknown format"),
        ("float8_e8m0fnu", "unknown format"),
        ("fp8-asym", "only integers have a zero point"),
        ("int8-asym-e8m0", "symmetric blocks"),
        ("fp4-g16-2level", "e4m3 block scales"),
    ],
)
def test_bad_strings(text, message):
    with pytest.raises(ValueError, match=message):
        Format.parse(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 32}, "two counts"),
        ({"block": (-1, 1)}, "two counts"),
        ({"scale_dtype": "int8"}, "unknown scale_dtype 'int8'; choose from float32"),
    ],
)
def test_bad_fields(options, message):
    with pytest.raises(ValueError, match=message):
        Format("int4", **options)
