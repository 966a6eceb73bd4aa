"""OCP MX in NumPy and ml_dtypes, to check what a device computes."""

import ml_dtypes
import numpy as np

ELEMENTS = {
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxbfp8": ml_dtypes.float8_e5m2,
    "mxfp6": ml_dtypes.float6_e2m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxint8": None,
}


def hostile_rows(rows: int, length: int) -> np.ndarray:
    """Float32 rows whose blocks span every exponent, with zero, subnormal, NaN and Inf ones."""
    rng = np.random.default_rng(0)
    exponents = rng.integers(-150, 125, (rows, -(-length // 32))).repeat(32, 1)[:, :length]
    x = np.ldexp(rng.normal(size=(rows, length)), exponents).astype(np.float32)
    x[0, :32], x[1, :32] = 0, rng.normal(size=32)[:length] * 2.0**-129
    x[2, -1], x[3, 0] = np.nan, -np.inf
    return x


def round_trip(rows: np.ndarray, format: str) -> np.ndarray:
    """What the rows decode to after the floor rule, in their own dtype."""
    length, element = rows.shape[1], ELEMENTS[format]
    with np.errstate(all="ignore"):
        padded = np.pad(rows.astype(np.float64), ((0, 0), (0, -length % 32)))
        blocks = padded.reshape(len(rows), -1, 32)
        amax = np.abs(blocks).max(-1, keepdims=True)
        largest = 127 / 64 if element is None else float(ml_dtypes.finfo(element).max)
        exponent = np.clip(np.frexp(amax)[1] - np.frexp(largest)[1], -127, 127)
        scaled = np.ldexp(blocks, -exponent)
        if element is None:
            values = np.clip(np.rint(scaled * 64), -128, 127) / 64
        else:
            values = np.clip(scaled, -largest, largest).astype(element).astype(np.float64)
        decoded = np.where(np.isfinite(amax), np.ldexp(values, exponent), np.nan)
        return decoded.reshape(len(rows), -1)[:, :length].astype(np.float32).astype(rows.dtype)
