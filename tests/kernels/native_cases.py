"""Random operands for the native handler, and their product by NumPy and ml_dtypes."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxq._formats.element import ELEMENTS
from jaxq._kernels import native

OPERANDS = "x x_scale x_zero_point codes scale zero_point offset tensor_scale index table"


class Case(NamedTuple):
    operands: dict
    options: native.Options
    table: np.ndarray
    expected: np.ndarray
    bound: np.ndarray

    def check(self, y):
        finite = np.isfinite(self.expected)
        np.testing.assert_array_equal(np.isfinite(y), finite, str(self.options))
        assert (abs(y[finite] - self.expected[finite]) <= self.bound[finite]).all(), self.options


def values_of(element):
    codes = np.arange(1 << element.bits)
    if element.floating:
        return codes.astype(np.uint8).view(element.name).astype(np.float64)
    if element.table:
        return np.array(element.table)
    return np.where(codes > element.highest, codes - len(codes), codes) * element.unit


def packed(codes, stride):
    bits = (codes[..., None] >> np.arange(stride, dtype=np.uint8)) & 1
    return np.packbits(bits.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


@np.errstate(invalid="ignore")
def random_case(seed, bfloat16_dots=False):
    """The weight is made as [stack, channels, stream], and transposed at the end."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    element = list(ELEMENTS.values())[seed % len(ELEMENTS)]
    element = ELEMENTS["float4_e2m1fn"] if seed % 12 == 11 else element  # it has more kernels
    element = ELEMENTS["lut4"] if seed % 24 == 17 else element
    is_table = element.bits <= 4 and (element.floating or element.learned)
    is_integer = (is_table or (element.is_integer and element.bits > 1)) and pick(False, True)
    is_integer = bool(is_integer) and not bfloat16_dots
    length, channels = (pick(1, 7, 33, 64, 100, 129, 256, 577, 1100) for _ in range(2))
    batch, rows = pick(1, 1, 2, 4), pick(1, 1, 1, 2, 2, 3, 5, 8, 13, 17, 40)
    if channels * length < 5000:
        rows = pick(rows, rows, 300)
    rows = pick(17, 23, 40) if bfloat16_dots else rows
    block = pick(16, 32, 48, 128, 2000) if is_integer else pick(1, 5, 16, 32, 32, 48, 128, 2000)
    channel_block, stack = pick(1, 1, 1, 3, 128, 2000), pick(batch, 3)
    grid = stack, -(-channels // channel_block), -(-length // block)

    def spread(x):
        return x[:, np.arange(channels) // channel_block][..., np.arange(length) // block]

    values = values_of(element)
    codes = rng.choice(np.flatnonzero(np.isfinite(values)), (stack, channels, length)).astype("u1")
    if is_integer and element.bits == 8 and pick(False, True):  # as a symmetric format has them
        codes[codes == element.lowest % 256] = 1
    codes[0, 0, 0] = pick(0, *np.flatnonzero(~np.isfinite(values)))
    a = dict.fromkeys(OPERANDS.split())
    center = pick(0, element.center) if element.is_integer else 0
    w = values[codes] - center
    if element.is_integer and not center and pick(False, True):
        dtype = pick("int32", "int8" if element.signed else "uint8")
        a["zero_point"] = rng.integers(element.lowest, element.highest + 1, grid).astype(dtype)
        w -= spread(a["zero_point"])
    scale_type = pick("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn")
    scale = (2 ** rng.uniform(-9, -1, grid)).astype(scale_type)
    a["scale"] = scale.view("u1") if scale.itemsize == 1 else scale
    a["index"] = None if stack == batch else rng.integers(-1, stack + 1, (batch, 1, 1), "i4")
    if batch == 4 and stack != batch:  # as a ragged dot gives them
        a["index"].sort(0)
    index = np.arange(batch) if a["index"] is None else a["index"].ravel()
    scale, rounding = scale.astype("f4")[index % stack], "float32"
    w = w[index % stack]
    if element.learned:
        a["table"] = rng.normal(size=(batch, 1, len(values))).astype("f4")
        if pick(False, True):  # bytes times a step
            peaks = abs(a["table"]).max(-1, keepdims=True)
            a["table"] = np.rint(a["table"] / peaks * 127) * np.float32(3 / 256)
        w = np.take_along_axis(a["table"], codes[index % stack].astype(int), -1)
    if pick(False, True):
        a["tensor_scale"] = rng.choice(rng.uniform(0.5, 2, 2), (batch, 1, 1)).astype("f4")
        scale *= a["tensor_scale"]
    w = (w * spread(scale)).astype("f4")
    magnitude = abs(w)
    if not is_integer and not bfloat16_dots and pick(False, False, True):
        a["offset"] = rng.normal(size=grid).astype(pick("float32", "float16", "bfloat16"))
        offset = spread(a["offset"].astype("f4"))[index % stack]
        w, magnitude = w + offset, magnitude + abs(offset)
    elif not is_integer:
        rounding = (
            "bfloat16" if bfloat16_dots else pick("float32", "float32", "float16", "bfloat16")
        )
        largest = float(ml_dtypes.finfo(rounding).max)
        w = np.where(np.isinf(w), w, w.clip(-largest, largest)).astype(rounding)
    w = np.where(((index < 0) | (index >= stack))[:, None, None], np.nan, w.astype("f8"))

    contracts_stream, stream_axis, group = is_integer or pick(True, True, False), pick(0, 1), 0
    x_block = 0
    shape = batch, rows, length if contracts_stream else channels
    x = a["x"] = rng.normal(size=shape).astype("bfloat16" if bfloat16_dots else "f4").astype("f4")
    x[1::2, pick(0, rows // 2, rows) :] = 0  # padding
    if is_integer:
        group = pick(block, block, 16, 8)
        groups, columns = (batch, rows, -(-length // group)), np.arange(length) // group
        x = a["x"] = rng.integers(-128, 128, shape, "i1")
        if pick(False, True):
            a["x_zero_point"] = rng.integers(-128, 128, groups, "i4")
            x = x - a["x_zero_point"][..., columns]
        a["x_scale"] = rng.uniform(0.5, 2, groups).astype("f4")
        x = x * a["x_scale"][..., columns].astype("f8")
    if is_integer and pick(False, False, True):
        x_block, x = (
            min(pick(group, 4 * group, length), length),
            rng.normal(size=shape).astype("f4"),
        )
        a |= {"x": x, "x_scale": None, "x_zero_point": None}
        peaks = np.maximum.reduceat(abs(x), np.arange(0, length, x_block), -1)
        step = (peaks / 127)[..., np.arange(length) // x_block]
        x = np.rint(x / step) * step.astype("f8")
    stride = pick(element.bits, element.bits, 8)
    a["codes"] = packed(codes, stride)
    for name in ("codes", "scale", "zero_point", "offset") * (stream_axis == 0):
        a[name] = None if a[name] is None else np.ascontiguousarray(a[name].mT)
    options = native.Options(
        instruction_set=0,
        **native._describe(element, is_integer),
        twice_center=int(2 * center),
        stride=stride,
        stream_axis=stream_axis,
        contracted_axis=stream_axis if contracts_stream else 1 - stream_axis,
        block=block,
        channel_block=channel_block,
        byte_scale=native._TYPES.index("e8m0" if "e8m0" in scale_type else "e4m3"),
        rounding=native._TYPES.index("float32" if bfloat16_dots else rounding),
        group=group,
        x_block=x_block,
        bfloat16_dots=bfloat16_dots,
    )
    w, magnitude = (y.mT if contracts_stream else y for y in (w, magnitude.astype("f8")))
    return Case(a, options, native._table(element), x @ w, 3e-6 * (abs(x) @ magnitude))
