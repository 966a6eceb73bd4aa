"""Random programs against dequantizing, and against an account of them in NumPy."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from networks import Network
from programs import SHAPES, Program
from support import assert_close, floats, sampled

import jaxq
from jaxq import Rule, with_qarrays

pytestmark = pytest.mark.unoptimized

FORMATS = ["int4-g16-asym", "nvfp4", "int8", "mxfp6", "fp8-tensor", "uint3-g8"]
each_seed = pytest.mark.parametrize("seed", sampled(range(12), 12))


def quantized(program, format):
    return jaxq.quantize_tree(program.params, Rule("*", format, axis=-2))


def pulled_back(fn):
    """The results, and their gradient in the activations."""

    def both(params, inputs):
        y, pull_back = jax.vjp(lambda xs: fn(params, (xs, inputs[1])), inputs[0])
        return y, pull_back(y)

    return both


def assert_each_matrix_close(actual, expected, tolerance=2e-5):
    """A stack's matrices differ in size, and the small ones count too."""
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(*(list(np.reshape(y, (-1, *y.shape[-2:]))) for y in (a, b)), tolerance)


@each_seed
def test_values_and_gradients_are_those_of_dequantizing(seed):
    program = Program(seed)
    q = quantized(program, FORMATS[seed % len(FORMATS)])
    expected = jax.jit(pulled_back(program))(jaxq.dequantize(q), program.inputs)
    for fn in (pulled_back(with_qarrays(program)), with_qarrays(pulled_back(program))):
        assert_each_matrix_close(jax.jit(fn)(q, program.inputs), expected)


@pytest.mark.parametrize("seed", sampled(range(12), 12))
def test_rotated_weights_give_the_values_and_gradients_of_dequantizing(seed):
    program = Program(300 + seed)
    formats = ["int4-g16-h16", "mxfp4-h32", "int8-h8", "nvfp4-h16"]
    # Two rotations, so that some programs join weights that differ in it.
    rules = [Rule("v", formats[seed // 3], axis=-2), Rule("*", formats[seed % 4], axis=-2)]
    q = jaxq.quantize_tree(program.params, rules)
    expected = jax.jit(pulled_back(program))(jaxq.dequantize(q), program.inputs)
    for fn in (pulled_back(with_qarrays(program)), with_qarrays(pulled_back(program))):
        assert_each_matrix_close(jax.jit(fn)(q, program.inputs), expected)


@pytest.mark.thorough
@each_seed
def test_calibration_sees_what_numpy_does(seed):
    program = Program(100 + seed)
    calibration = jaxq.calibrate(program, program.params, [program.inputs], progress=False)
    expected = program.rows_seen()
    assert set(calibration) == {name for name, _ in expected}
    for name, seen in calibration.items():
        assert (seen.axes, seen.stack) == ((len(SHAPES[name]) - 2,), (0,) * (name in "st"))
        for layer in np.ndindex(seen.count.shape):
            rows = expected.get((name, sum(layer)), np.zeros((0, 32)))
            assert seen.count[layer] == len(rows)
            filled = np.nan_to_num(rows)
            assert_close(
                seen.second_moments[layer], np.float32(filled.T @ filled / max(len(rows), 1))
            )
            np.testing.assert_allclose(seen.minimum[layer], np.fmin.reduce(rows, initial=np.inf))
            np.testing.assert_allclose(seen.maximum[layer], np.fmax.reduce(rows, initial=-np.inf))


@pytest.mark.thorough
@each_seed
def test_static_activations_round_as_numpy_does(seed):
    program = Program(200 + seed)
    q = quantized(program, FORMATS[seed % len(FORMATS)])

    def model(params, inputs):  # a stack needs data for all its layers, and this gives it some
        return program(params, inputs), [np.ones(32, "f4") @ params[name] for name in "st"]

    calibration = jaxq.calibrate(model, program.params, [program.inputs], progress=False)
    options = {"activations": "int8", "calibration": calibration}
    outside = jax.jit(pulled_back(with_qarrays(model, **options)))(q, program.inputs)
    expected = program.with_static_int8(jax.tree.map(np.asarray, jaxq.dequantize(q)))
    assert_each_matrix_close(outside[0][0], expected)
    inside = jax.jit(with_qarrays(pulled_back(model), **options))(q, program.inputs)
    assert_each_matrix_close((inside[0][0], inside[1]), (outside[0][0], outside[1]))


def transformed(w, kinds, dtype):
    """The weight, with two of a rotation, smoothing, act-order and a learned table."""
    rng, format = np.random.default_rng(0), "lut4-g16" if "table" in kinds else "int4-g16"
    q = jaxq.quantize(w, format, axis=-2)
    return jaxq.QArray.from_parts(
        q.values,
        q.scale,
        format + "-h16" * ("rotation" in kinds),
        axis=-2,
        table=q.table,
        group_index=rng.permutation(32) // 16 if "act-order" in kinds else None,
        input_scale=2.0 ** rng.integers(-2, 1, (*w.shape[:-1], 1))
        if "smoothing" in kinds
        else None,
        dtype=dtype,
    )


PAIRS = list(itertools.combinations(["rotation", "smoothing", "act-order", "table"], 2))


@pytest.mark.parametrize("seed", sampled(range(18), 18))
def test_each_pair_of_transforms_in_each_dtype(seed):
    program, dtype = Program(400 + seed, 3), ["float32", "bfloat16", "float16"][seed // 6]
    q = {name: transformed(w, PAIRS[seed % 6], dtype) for name, w in program.params.items()}
    inputs = [x.astype(dtype) for x in program.inputs[0]], program.inputs[1]

    def both(run):  # one pass is in the range of float16, but its square is not
        def fn(params):
            y, pull_back = jax.vjp(lambda xs: run(params, (xs, inputs[1])), inputs[0])
            return y, pull_back(inputs[0])

        return jax.jit(fn)

    frozen = jaxq.with_recipe(program, jaxq.Recipe())
    expected = both(program)(jaxq.dequantize(q))
    for run in (with_qarrays(program), frozen):
        assert_each_matrix_close(both(run)(q), expected, 2e-5 if dtype == "float32" else 3e-2)


SETTINGS = [
    ("int3-g16", None),
    ("int4-g32-h8", "int4"),
    ("nvfp4", "mxfp4"),
    ("int3-g32-asym", "int8"),
]


@pytest.mark.parametrize("seed", sampled(range(12), 12))
def test_a_recipe_trains_what_is_served(seed):
    network, (weights, inputs) = Network(seed), SETTINGS[seed // 3]
    (x,), recipe = network.batches(1, 16), jaxq.Recipe(forward_weight=weights, forward_input=inputs)
    q = jaxq.quantize_tree(network.params, weights, trace=lambda p: network(p, x))
    served = jax.jit(with_qarrays(network, activations=inputs))(q, x)
    trained = jax.jit(jaxq.with_recipe(network, recipe))(network.params, x)
    # A last bit can turn a rounding or a router the other way, in a few rows.
    errors = np.abs(floats(trained) - floats(served)).max(1) / np.abs(floats(served)).max()
    assert np.median(errors) < (1e-5 if network.dtype == "float32" else 1e-2)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(12))
def test_fit_is_no_worse_than_gptq_or_rounding(seed):
    network, (weights, inputs) = Network(100 + seed), SETTINGS[seed // 3]
    params, batches = network.params, network.batches(*[(8, 64), (1, 48)][seed % 2])
    test = network.batches(32, len(batches[0]))
    seen = jaxq.calibrate(network, params, batches, progress=False)
    options = {"trace": lambda p: network(p, batches[0])}
    results = [
        jaxq.fit(network, params, weights, batches, activations=inputs, progress=False),
        jaxq.quantize_tree(params, weights, **options),
        jaxq.quantize_tree(params, weights, method="gptq", calibration=seen, **options),
    ]
    run = jax.jit(
        lambda q: jax.lax.map(partial(with_qarrays(network, activations=inputs), q), test)
    )
    exact = floats(jax.lax.map(partial(network, params), test))
    ours, *theirs = (np.linalg.norm(floats(run(q)) - exact) for q in results)
    assert ours < 1.03 * min(theirs)
