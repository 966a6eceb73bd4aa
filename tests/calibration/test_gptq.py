import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, floats, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

W = {"kernel": normal(80, 24)}
# Correlated inputs of unequal variance, as a model's are.
X = normal(400, 80, seed=1) @ (normal(80, 80, seed=2) * np.logspace(0, -2, 80, dtype="f4")[:, None])
gptq = functools.partial(jaxq.quantize_tree, method="gptq")


def calibrated(x, tree=W, fn=lambda p, x: x @ p["kernel"]):
    return jaxq.calibrate(fn, tree, [x], progress=False)


@pytest.fixture(scope="module")
def calibration():
    return calibrated(X)


def output_error(q, x=X, w=W["kernel"]):
    return np.sum((x @ (floats(q) - w)) ** 2)


@pytest.mark.parametrize(
    "format", sampled(["int4-g32", "uint3-asym-f16", "nf4-g64", "mxfp4", "nvfp4"], 5)
)
def test_it_gives_an_ordinary_qarray_with_less_error(format, calibration):
    q, plain = gptq(W, format, calibration=calibration), jaxq.quantize_tree(W, format)
    assert jax.eval_shape(lambda: q)["kernel"].nbytes == plain["kernel"].nbytes
    assert jax.tree.structure(q) == jax.tree.structure(plain)
    assert output_error(q["kernel"]) < 0.3 * output_error(plain["kernel"])


def test_it_equals_the_papers_algorithm(calibration):
    """One input at a time, with the inverse Hessian updated by elimination, in float64."""
    rule = [jaxq.Rule("kernel", "int4", scaling="range")]
    q = gptq(W, rule, calibration=calibration)["kernel"]
    hessian, w = X.T.astype(float) @ X, W["kernel"].astype(float)
    inverse = np.linalg.inv(hessian + 0.01 * np.diag(hessian).mean() * np.eye(80))
    scale, values = np.abs(w).max(0) / 7, np.zeros_like(w)
    for k in np.argsort(-np.diag(hessian)):
        values[k] = np.clip(np.rint(w[k] / scale), -7, 7)
        w -= np.outer(inverse[k] / inverse[k, k], w[k] - values[k] * scale)
        inverse -= np.outer(inverse[k], inverse[k]) / inverse[k, k]
    assert np.mean(floats(q.values) != values) < 0.01


@pytest.mark.parametrize(
    "x",
    sampled(
        [X[:2] * (np.arange(80) % 3 > 0), X * (np.arange(80) % 3 > 0), X * 1e15, X * 1e-15, X * 0]
    ),
)
@pytest.mark.filterwarnings("ignore:.*saw no data")
def test_dead_inputs_and_singular_moments(x):
    x = x.astype(np.float32)
    q = gptq(W, "int4-g32", calibration=calibrated(x))["kernel"]
    assert np.abs(floats(q) - W["kernel"]).max() < 2
    unit = x / max(np.abs(x).max(), 1e-30)
    assert output_error(q, unit) <= output_error(jaxq.quantize_tree(W, "int4-g32")["kernel"], unit)


def test_a_nan_spoils_only_its_block(calibration):
    w = W["kernel"].copy()
    w[3, 5] = np.nan
    q = gptq({"kernel": w}, "int4-g32", calibration=calibration)["kernel"]
    assert np.isnan(floats(q)).sum() == 32


@pytest.mark.thorough
def test_a_scanned_and_transposed_stack_equals_its_layers():
    xs, stack = np.stack([X, X[:, ::-1]]), {"w": np.stack([W["kernel"].T] * 2)}

    def model(p, xs):
        return jax.lax.map(lambda layer: layer[0] @ layer[1].T, (xs, p["w"]))

    q = gptq(stack, "int4-g32", calibration=calibrated(xs, stack, model))["w"]
    assert q.block_shape == (1, 1, 32)
    for layer, x in zip(floats(q), xs, strict=True):
        alone = gptq(W, "int4-g32", calibration=calibrated(x))["kernel"]
        assert np.mean(floats(alone) != layer.T) < 0.01


def test_it_says_when_a_weight_saw_no_data():
    tree = W | {"spare": W}
    with pytest.warns(UserWarning, match="saw no data.*'spare/kernel'"):
        q = gptq(tree, "int4-g32", calibration=calibrated(X, tree))
    assert_same_bits(q["spare"], jaxq.quantize_tree(W, "int4-g32"))


def test_errors_name_the_cause(calibration):
    with pytest.raises(ValueError, match="go together"):
        gptq(W, "int4")
    with pytest.raises(ValueError, match="go together"):
        jaxq.quantize_tree(W, "int4", calibration=calibration)
    with pytest.raises(ValueError, match="unknown method 'awq'"):
        jaxq.quantize_tree(W, "int4", method="awq")
    with pytest.raises(ValueError, match=r"\(80, 24\) in the calibration"):
        gptq({"kernel": normal(80, 8)}, "int4", calibration=calibration)
    with pytest.raises(TypeError, match=r"jaxq\.calibrate"):
        gptq(W, "int4", calibration=[X])


@pytest.mark.parametrize(
    "move",
    sampled(
        [lambda w: w[np.arange(80) * 7 % 80], lambda w: jnp.roll(w, 16, 0), lambda w: w[::-1]], 3
    ),
)
def test_the_hessian_follows_a_rearranged_weight(move):
    x = X * np.logspace(0, 2, 80, dtype="f4")
    calibration = calibrated(x, fn=lambda p, x: x @ move(p["kernel"]))
    fitted, plain = gptq(W, "int4-g32", calibration=calibration), jaxq.quantize_tree(W, "int4-g32")
    errors = [np.sum((x @ move(floats(q["kernel"]) - W["kernel"])) ** 2) for q in (fitted, plain)]
    assert errors[0] < 0.3 * errors[1]
