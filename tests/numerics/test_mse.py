import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, block_errors, floats, normal, sampled

import jaxq


@pytest.mark.parametrize(
    ("format", "dtype", "ratio"),
    sampled(
        [
            ("int4-g32", "float32", 0.75),
            ("uint3-g16-bf16", "bfloat16", 0.65),
            ("int2", "float32", 0.4),
            ("int1-g32", "float32", 0.3),
            ("uint4-g32-asym-f16", "float32", 0.95),
            ("int4-g16-e4m3-2level", "float32", 0.8),
            ("fp8-g8x4", "float32", 0.8),
            ("nf4-g64", "float16", 0.85),
            ("mxfp4", "float32", 0.98),
            ("nvfp4", "float32", 0.8),
        ],
        4,
    ),
)
def test_no_block_is_worse_and_the_whole_is_better(format, dtype, ratio):
    x = normal(96, 75) * np.exp(normal(96, 75, seed=1) / 3)
    x[0], x[1, :16] = 0, np.abs(x[1, :16])
    x = jnp.asarray(x, dtype)
    searched = block_errors(x, jaxq.quantize(x, format, scaling="mse"))
    default = block_errors(x, jaxq.quantize(x, format))
    assert (searched <= default).all()
    assert searched.sum() < ratio * default.sum()


@pytest.mark.unoptimized
def test_a_signed_scale_uses_the_lowest_code():
    x = np.arange(-7, 9, dtype=np.float32) * [[1], [-1]]
    q = jaxq.quantize(x, "int4", scaling="mse")
    np.testing.assert_array_equal(np.sign(q.scale), [[-1], [1]])
    np.testing.assert_array_equal(floats(q.values)[:, -1], [-8, -8])
    assert_close(q @ normal(16), floats(q) @ normal(16))


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4"])
def test_extreme_blocks(format):
    x = normal(96, 75) * np.exp2(np.linspace(-140, 125, 96, dtype=np.float32))[:, None]
    x[50, 0], x[51, 40] = np.nan, np.inf
    searched = block_errors(x, jaxq.quantize(x, format, scaling="mse"))
    default = block_errors(x, jaxq.quantize(x, format))
    np.testing.assert_array_equal(np.argwhere(np.isnan(searched)), [[50, 0], [51, 1]])
    assert not (searched > default).any()
