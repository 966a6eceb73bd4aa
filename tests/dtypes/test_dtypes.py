import functools
import itertools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import EVERY_BFLOAT16, FLOATS, assert_same_bits, floats, sampled

from jaxq import dtypes
from jaxq.dtypes import DType

PAIRS = list(itertools.product(DType, DType))
NUMPY_TYPES = [t for t in DType if t.scalar_type.__module__ == "numpy"]
NARROW_INTEGERS = [t for t in DType if dtypes.is_integral(t) and dtypes.bit_width(t) <= 8]


def test_the_table():
    assert (len(DType), str(next(iter(DType))), str(list(DType)[-1])) == (30, "bool", "uint4")
    for t in DType:
        forms = [t, str(t), np.dtype(t), t.scalar_type, t.scalar_type(1), np.ones(2, t)]
        assert all(dtypes.dtype_of(form) is t for form in forms)
        assert dtypes.size_of(t) == np.dtype(t).itemsize
        kinds = {
            dtypes.is_boolean: jnp.bool_,
            dtypes.is_floating_point: jnp.floating,
            dtypes.is_integral: jnp.integer,
            dtypes.is_signed_integral: jnp.signedinteger,
            dtypes.is_unsigned_integral: jnp.unsignedinteger,
        }
        assert all(test(t) == jnp.issubdtype(np.dtype(t), kind) for test, kind in kinds.items())
        if t is not DType.BOOL:
            info = ml_dtypes.finfo if dtypes.is_floating_point(t) else ml_dtypes.iinfo
            assert dtypes.bit_width(t) == info(t.scalar_type).bits
    others = [True, 1, 1.0, float, jnp.bfloat16, jnp.ones(2, jnp.int4)]
    expected = ["bool", "int64", "float64", "float64", "bfloat16", "int4"]
    assert list(map(dtypes.dtype_of, others)) == expected


@pytest.mark.parametrize("dtype", [t for t in DType if t not in ("int1", "uint1")])
def test_mlir_names_are_what_jax_lowers_to(dtype):
    with jax.enable_x64():
        text = jax.jit(lambda x: x.astype(dtype)).lower(np.ones(3, np.float32)).as_text()
    assert re.search(r"-> \(tensor<3x(\w+)>", text)[1] == dtypes.to_mlir_type(dtype)


def test_pjrt_numbers_follow_the_order_of_the_header():
    header = (
        "- bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16 "
        "- - float8_e5m2 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz int4 "
        "uint4 - int2 uint2 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn int1 uint1 "
        "float6_e2m3fn float6_e3m2fn -"
    )
    for number, name in enumerate(header.split()):
        if name == "-":
            with pytest.raises(ValueError, match=f"type {number} has no DType"):
                dtypes.from_pjrt_buffer_type(number)
        else:
            assert dtypes.from_pjrt_buffer_type(number) is DType(name)
            assert dtypes.to_pjrt_buffer_type(name) == number


@functools.cache
def every_value(dtype):
    codes = np.arange(1 << dtypes.bit_width(dtype), dtype=f"u{dtypes.size_of(dtype)}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float64)


def test_safe_casts_are_exactly_those_that_keep_every_value():
    for source, target in PAIRS:
        if dtypes.bit_width(source) <= 16:
            values = every_value(source)
            with np.errstate(all="ignore"):
                kept = values.astype(target).astype(np.float64)
            expected = np.array_equal(kept, values, equal_nan=True)
        else:
            expected = target in NUMPY_TYPES and np.can_cast(str(source), str(target))
        assert dtypes.can_cast(source, target) == expected, (source, target)


def test_numpys_own_types_follow_numpy():
    for a, b in itertools.product(NUMPY_TYPES, repeat=2):
        assert dtypes.promote_types(a, b) == np.promote_types(str(a), str(b)).name
        for casting in ("no", "equiv", "safe", "same_kind", "unsafe"):
            assert dtypes.can_cast(a, b, casting) == np.can_cast(str(a), str(b), casting)


def test_promotion_is_symmetric_and_safe():
    for a, b in PAIRS:
        result = dtypes.promote_types(a, b)
        assert result is dtypes.promote_types(b, a)
        assert dtypes.can_cast(a, result)
        assert dtypes.can_cast(b, result)


@pytest.mark.parametrize(
    "types",
    [
        "int4 uint4 int8",
        "bool uint1 uint1",
        "bool int1 int2",
        "float8_e4m3fn float8_e5m2 float16",
        "float6_e2m3fn float6_e3m2fn float8_e4m3fn",
        "float4_e2m1fn int4 float6_e3m2fn",
        "float8_e8m0fnu float16 float32",
    ],
)
def test_narrow_promotions(types):
    a, b, expected = types.split()
    assert dtypes.promote_types(a, b) == expected


@pytest.mark.parametrize("dtype", sampled([*FLOATS, "float8_e8m0fnu", *NARROW_INTEGERS]))
def test_every_code_decodes_and_encodes_back(dtype):
    values = floats(every_value(dtype))
    codes = np.arange(len(values), dtype=np.uint8)
    np.testing.assert_array_equal(jax.jit(dtypes.decode, static_argnums=1)(codes, dtype), values)
    again = dtypes.encode(values, dtype, saturate=False)
    assert_same_bits(again[~np.isnan(values)], codes[~np.isnan(values)])


@pytest.mark.parametrize("dtype", sampled([*FLOATS, "float8_e8m0fnu"], 5))
def test_encoding_with_and_without_saturation(dtype):
    x = EVERY_BFLOAT16[~np.isnan(EVERY_BFLOAT16)]
    info = ml_dtypes.finfo(dtype)
    clipped = np.clip(x, float(info.min), float(info.max))
    if dtype == "float8_e8m0fnu":  # ml_dtypes rounds the subnormals just above 2**-127 up
        keep = (x <= 2.0**-127) | (x >= 1.5 * 2.0**-127)
        x, clipped = x[keep], np.where(x < 0, x, clipped)[keep]
    for saturate, expected in [(False, x), (True, clipped)]:
        codes = jax.jit(lambda x, saturate=saturate: dtypes.encode(x, dtype, saturate=saturate))(x)
        assert_same_bits(codes, expected.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("dtype", sampled(NARROW_INTEGERS, 3))
def test_integers_round_and_saturate(dtype):
    x, values = np.arange(-300, 300, 0.5, dtype=np.float32), every_value(dtype)
    decoded = dtypes.decode(dtypes.encode(x, dtype), dtype)
    np.testing.assert_array_equal(decoded, np.clip(np.rint(x), values.min(), values.max()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dtypes.size_of("fp8"), ValueError, "unknown dtype 'fp8'; choose from bool"),
        (lambda: dtypes.dtype_of(1j), ValueError, "complex128"),
        (lambda: dtypes.dtype_of(None), TypeError, "got None"),
        (lambda: dtypes.can_cast("int8", "int8", "exact"), ValueError, "same_kind"),
        (lambda: dtypes.encode(1.0, "float32"), ValueError, "not narrow"),
        (lambda: dtypes.encode(1, "int4"), TypeError, "takes floats"),
        (lambda: dtypes.decode(1.0, "int4"), TypeError, "integer bit patterns"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
