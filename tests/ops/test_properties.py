"""Seeded draws of formats, shapes and axes. `--hypothesis-profile=deep` draws many more."""

import math
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from checkpoint_support import CONTAINERS
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    INTEGERS,
    PRESETS,
    assert_same_bits,
    block_errors,
    floats,
    normal,
    per_block,
    sampled,
    spread,
)

import jaxq
from jaxq._formats.element import NF4_VALUES

LENGTHS = st.sampled_from([32, 3, 64, 1, 8, 17, 2, 48, 33])


def drawn(*strategies):
    """`given`, in four batches with different draws. Only the first runs by default."""

    def decorate(test):
        quarter = settings(max_examples=settings().max_examples // 4)
        batches = pytest.mark.parametrize("batch", sampled(range(4), 4))
        return batches(quarter(given(*strategies)(test)))

    return decorate


@st.composite
def spelled_out(draw):
    element = draw(st.sampled_from([*INTEGERS, *FLOATS, "nf4", "fixed8"]))
    block = draw(st.sampled_from(["-g16", "", "-tensor", "-g32", "-g5", "-g1", "-g8x4", "-g3x0"]))
    scale = draw(st.sampled_from(["", "-bf16", "-f16", "-e8m0", "-e4m3", "-e4m3-2level"]))
    asymmetric = element in INTEGERS and scale != "-e8m0" and draw(st.booleans())
    return element + block + "-asym" * asymmetric + scale


FORMATS = spelled_out() | st.sampled_from(PRESETS)


@st.composite
def weights(draw, dtypes=("float32", "bfloat16", "float16")):
    """An array with heavy tails, the axes that it was quantized along, and the QArray."""
    format = draw(FORMATS)
    shape = draw(st.lists(LENGTHS, min_size=1, max_size=4).filter(lambda s: math.prod(s) < 20_000))
    axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=2, unique=True))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = rng.standard_t(3, shape) * draw(st.sampled_from([1, 0.01, 30])) + draw(st.integers(0, 1))
    x = jnp.asarray(x, draw(st.sampled_from(dtypes)))
    return x, tuple(axes), jaxq.quantize(x, format, axis=axes)


def bits_of(element):
    if element in FLOATS:
        return ml_dtypes.finfo(element).bits
    return int(element[-1])


def levels_of(format):
    """The numbers that a block must at least be able to choose from, in order."""
    element, bits = format.element, bits_of(format.element)
    if element in FLOATS:
        levels = np.arange(1 << bits, dtype=np.uint8).view(element).astype(np.float32)
        return np.unique(levels[np.isfinite(levels)])
    if element in ("nf4", "fixed8"):
        return np.array(NF4_VALUES) if element == "nf4" else np.arange(-127, 128) / 64
    lowest = 0 if element.startswith("u") else -(1 << (bits - 1))
    return np.arange(lowest + (bits > 1 and not format.asymmetric), lowest + (1 << bits))


@drawn(weights(["float32"]))
def test_no_level_is_nearer_and_the_scale_fits_the_block(batch, weight):
    x, _, q = weight
    x, levels = np.asarray(x, np.float64), levels_of(q.format)
    scale = spread(floats(q.scale) * floats(1 if q.tensor_scale is None else q.tensor_scale), q)
    zero = 0 if q.zero_point is None else spread(floats(q.zero_point), q)
    above = np.searchsorted(levels, x / scale + zero).clip(1, len(levels) - 1)
    least = np.minimum(*(abs((levels[i] - zero) * scale - x) for i in (above - 1, above)))
    error = abs(floats(q) - x)
    assert (error <= least + 1e-6 * (abs(x) + abs(zero * scale))).all()

    if q.format.scale_dtype in ("float32", "bfloat16"):  # the others can run out of range
        peak = per_block(np.maximum, abs(x), q.block_shape)
        step = np.diff(levels).max() / (levels[-1] - levels[0]) * 2 * spread(peak, q)
        rounding = 4 * ml_dtypes.finfo(q.format.scale_dtype).eps.astype(float) * spread(peak, q)
        assert (error <= step / 2 + rounding).all()


@pytest.mark.thorough
@drawn(weights(["float32"]))
def test_searching_makes_no_block_worse(batch, weight):
    x, axes, q = weight
    searched = jaxq.quantize(x, q.format, axis=axes, scaling="mse")
    assert (block_errors(x, searched) <= block_errors(x, q) * 1.0001).all()


@pytest.mark.thorough
@drawn(weights())
def test_training_sees_the_quantized_weights(batch, weight):
    x, axes, q = weight
    y, pull_back = jax.vjp(jax.jit(lambda x: jaxq.fake_quantize(x, q.format, axis=axes)), x)
    assert_same_bits(y, np.asarray(q))
    np.testing.assert_array_equal(floats(pull_back(jnp.ones_like(y))[0]), 1)


@pytest.mark.thorough
@drawn(weights(["float32"]))
@pytest.mark.unoptimized
def test_gptq_on_independent_inputs_is_rounding(batch, weight):
    x, axes, q = weight
    inputs = [x.shape[axis] for axis in axes]
    assume(x.ndim > len(axes) and 1 < math.prod(inputs) <= 512 and x.size > math.prod(inputs))

    def model(tree, rows):
        return jnp.tensordot(rows, tree["kernel"], (tuple(range(1, rows.ndim)), axes))

    rows = np.eye(math.prod(inputs), dtype=np.float32).reshape(-1, *inputs)
    calibration = jaxq.calibrate(model, {"kernel": x}, [rows], progress=False)
    rules = [jaxq.Rule("kernel", q.format, axis=axes, scaling="mse")]
    fitted = jaxq.quantize_tree({"kernel": x}, rules, method="gptq", calibration=calibration)
    rounded = jaxq.quantize_tree({"kernel": x}, rules)
    errors = [np.linalg.norm(floats(tree["kernel"]) - x) for tree in (fitted, rounded)]
    np.testing.assert_allclose(*errors, rtol=0.01, atol=1e-6 * np.linalg.norm(x))


@pytest.mark.thorough
@drawn(st.lists(FORMATS, min_size=2, max_size=2), st.lists(LENGTHS, min_size=3, max_size=3))
@pytest.mark.unoptimized
def test_a_product_of_two_qarrays_is_that_of_their_values(batch, formats, lengths):
    a = jaxq.quantize(normal(*lengths[:2]) + 0.5, formats[0])
    b = jaxq.quantize(normal(*lengths[1:], seed=1), formats[1], axis=0)
    bound = 1e-5 * (abs(floats(a)) @ abs(floats(b))).max()
    np.testing.assert_allclose(jaxq.matmul(a, b), floats(a) @ floats(b), rtol=0, atol=bound)


@pytest.mark.thorough
@drawn(weights())
@pytest.mark.unoptimized
def test_packing_wastes_no_byte_and_loses_no_bit(batch, weight):
    x, axes, q = weight
    grids = {"zero_point": q.zero_point, "tensor_scale": q.tensor_scale}
    again = jaxq.QArray.from_parts(q.values, q.scale, q.format, axis=axes, dtype=x.dtype, **grids)
    assert_same_bits((again.values, np.asarray(again)), (q.values, np.asarray(q)))

    scale_bytes = q.scale.nbytes + q.scale.size * q.format.asymmetric
    scale_bytes += q.tensor_scale.nbytes if q.format.two_level else 0
    bits = bits_of(q.format.element)
    assert q.nbytes - scale_bytes in [-(-n * bits // 8) * (x.size // n) for n in x.shape]


@pytest.mark.thorough
@drawn(weights(), st.sampled_from(CONTAINERS), st.data())
@pytest.mark.unoptimized
def test_saving_keeps_every_bit(batch, weight, container, data):
    _, _, q = weight
    tree = {"layers": [q, q.transpose(data.draw(st.permutations(range(q.ndim))))]}
    with tempfile.TemporaryDirectory() as folder:
        jaxq.save(pathlib.Path(folder, "saved"), tree, to=container)
        assert_same_bits(jaxq.load(pathlib.Path(folder, "saved")), tree)


@st.composite
def rearrangements(draw, shape):
    """One of the things that models do to a weight before they multiply by it."""
    axis = draw(st.integers(0, len(shape) - 1))
    n, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    start = draw(st.sampled_from([0, n // 2, n // 3]))
    size = draw(st.sampled_from([n - start, max((n - start) // 2, 1)]))
    factor = draw(st.sampled_from([d for d in (2, 16, 3, 1, n) if n % d == 0]))
    order = draw(st.permutations(range(len(shape))))
    steps = {
        "transpose": lambda w: w.transpose(order),
        "slice": lambda w: jax.lax.slice_in_dim(w, start, start + size, axis=axis),
        "dynamic": lambda w: jax.lax.dynamic_slice_in_dim(w, jnp.asarray(start), size, axis),
        "take": lambda w: jnp.take(w, jnp.array([n - 1, 0, start]), axis),
        "divide": lambda w: w.reshape(*before, factor, -1, *after),
        "merge": lambda w: w.reshape(*before, -1, *after[1:]),
        "join": lambda w: jnp.concatenate([w, jax.lax.slice_in_dim(w, 0, size, axis=axis)], axis),
        "broadcast": lambda w: jnp.broadcast_to(w, (2, *shape)),
    }
    return steps[draw(st.sampled_from(list(steps)))]


@pytest.mark.thorough
@drawn(weights(["float32"]), st.data())
@pytest.mark.unoptimized
def test_with_qarrays_is_dequantizing_first(batch, weight, data):
    _, _, q = weight
    steps, shape = [], q.shape
    for _ in range(data.draw(st.integers(0, 3))):
        steps.append(data.draw(rearrangements(shape)))
        shape = jax.eval_shape(steps[-1], jax.ShapeDtypeStruct(shape, q.dtype)).shape
    axes = data.draw(st.permutations(range(len(shape))))
    contracted = axes[: data.draw(st.integers(1, 2))]
    batch = axes[len(contracted) :][: data.draw(st.integers(0, 1))]
    rows, weight_first = data.draw(st.sampled_from([1, 2, 9])), data.draw(st.booleans())
    x = np.random.default_rng(0).normal(size=[rows, *(shape[a] for a in contracted + batch)])

    def model(w, x):
        for step in steps:
            w = step(w)
        operands = [(x, [len(shape), *contracted, *batch]), (w, list(range(len(shape))))]
        first, second = operands[::-1] if weight_first else operands
        return jnp.einsum(*first, *second, [len(shape), *axes[len(contracted) :]])

    x, w = x.astype(np.float32), jaxq.dequantize(q)
    actual, expected = jax.jit(jaxq.with_qarrays(model))(q, x), jax.jit(model)(w, x)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (abs(actual - expected) <= 1e-5 * jax.jit(model)(abs(w), abs(x)).max()).all()
