"""Each element type against ml_dtypes, and the packed layout against NumPy."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
from support import EVERY_BFLOAT16, FLOATS, INTEGERS, assert_same_bits, floats, sampled

import jaxq
from jaxq._formats.element import NF4_VALUES


def every_value(name):
    codes = np.arange(1 << ml_dtypes.finfo(name).bits, dtype=np.uint8)
    return floats(codes.view(name))


def probes(grid):
    """Every bfloat16 that is a number, and three floats on each side of every tie."""
    grid = np.unique(grid[np.isfinite(grid)])
    ties = ((grid[1:] + grid[:-1]) / 2).view(np.int32)
    near = (ties[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    return np.concatenate([EVERY_BFLOAT16[~np.isnan(EVERY_BFLOAT16)], near.ravel()])


@pytest.mark.parametrize("name", sampled(FLOATS, 3))
def test_floats_encode_as_ml_dtypes_with_saturation(name):
    x, largest = probes(every_value(name)), float(ml_dtypes.finfo(name).max)
    q = jaxq.quantize(x, name, scale=1.0)
    expected = floats(np.clip(x, -largest, largest).astype(name))
    assert_same_bits(floats(q.values), expected)
    assert_same_bits(np.asarray(q), expected)


@pytest.mark.parametrize("name", sampled(FLOATS[1:] + FLOATS[:1], 6))
def test_every_float_code_decodes_and_multiplies(name):
    values = every_value(name)
    q = jaxq.QArray.from_parts(values[None], np.ones((1, len(values))), name, axis=0)
    np.testing.assert_array_equal(np.asarray(q)[0], values)
    np.testing.assert_array_equal(np.ones(1, np.float32) @ q, values)


@pytest.mark.parametrize("name", sampled(INTEGERS, 11))
def test_integers_round_to_even_and_saturate(name):
    bits = int(name[-1])
    low = 0 if name.startswith("u") else -(1 << bits - 1)
    x = probes(np.arange(low - 1, low + (1 << bits) + 1, dtype=np.float32))
    values = jaxq.quantize(x, name, scale=1.0).values
    np.testing.assert_array_equal(floats(values), np.clip(np.rint(x), low, low + (1 << bits) - 1))


@pytest.mark.parametrize(
    ("rounding", "name"),
    [
        *itertools.product(["nearest_away", "toward_zero"], ["int4", "nf4"]),
        *sampled(itertools.product(["nearest_away", "toward_zero"], FLOATS), 19),
    ],
)
def test_other_roundings_pick_the_right_neighbour(name, rounding):
    others = {"int4": np.arange(-8, 8), "nf4": NF4_VALUES}
    grid = np.float32(others[name]) if name in others else every_value(name)
    grid = np.unique(grid[np.isfinite(grid)])
    x = probes(grid)
    x = x[(np.abs(x) > 1e-30) & (x > grid[0]) & (x < grid[-1])]
    below, above = grid[np.searchsorted(grid, x, "right") - 1], grid[np.searchsorted(grid, x)]
    inner, outer = np.where(x > 0, below, above), np.where(x > 0, above, below)
    away = np.abs(x) >= np.abs((inner + outer) / 2) if rounding == "nearest_away" else False
    values = jaxq.quantize(x, name, scale=1.0, rounding=rounding).values
    np.testing.assert_array_equal(floats(values), np.where(away, outer, inner))


@pytest.mark.parametrize(
    ("bits", "shape", "axis"),
    sampled(
        [
            (bits, *layout)
            for bits in (4, 3, 6, 1, 2, 5, 7)
            for layout in [((3, 64), 1), ((21, 3), 0), ((2, 5, 2), 1)]
        ],
        8,
    ),
)
def test_storage_is_a_little_endian_bit_stream(bits, shape, axis):
    values = np.random.default_rng(bits).integers(-(1 << bits - 1), 1 << bits - 1, shape)
    q = jax.jit(lambda x: jaxq.QArray.from_parts(x, 1.0, f"int{bits}-g16", axis=axis))(values)
    rows = np.moveaxis(values, axis, -1)
    stream = ((rows[..., None] >> np.arange(bits)) & 1).reshape(*rows.shape[:-1], -1)
    expected = np.moveaxis(np.packbits(stream, axis=-1, bitorder="little"), -1, axis)
    assert_same_bits(q.tree_flatten()[0][0], expected)
    np.testing.assert_array_equal(floats(q.values), values)
