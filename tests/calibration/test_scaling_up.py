"""Shared and sharded Hessians, and calibrations on disk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support import assert_close, assert_same_bits, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

PARAMS = {
    name: {"kernel": normal(32, n, seed=n)} for name, n in zip("qkvo", (32, 8, 16, 4), strict=True)
}
X = normal(3, 40, 32)
ONE_RULE = jaxq.Rule("q/*", "int4", scaling="range")  # each shape compiles a GPTQ of its own


def attention(params, x):
    q, k, v, o = (params[name]["kernel"] for name in "qkvo")
    return jnp.concatenate([x @ jnp.concatenate([k, v], 1), jnp.tanh(x @ q) @ o], 1)


def calibrate(fn, params=PARAMS, batches=X):
    return jaxq.calibrate(fn, params, batches, progress=False)


def moments(x):
    x = x.reshape(-1, x.shape[-1])
    return x.T @ x / len(x)


def hessians(seen, names="qkvo"):
    return [seen[f"{name}/kernel"].second_moments for name in names]


@pytest.fixture(scope="module")
def seen():
    return calibrate(attention)


def test_weights_that_share_an_input_share_a_hessian(seen):
    q, k, v, o = hessians(seen)
    assert q is k is v
    assert_close([q, o], [moments(X), moments(np.tanh(X @ PARAMS["q"]["kernel"]))])
    assert_close(seen["v/kernel"].mean_square, np.diag(moments(X)))


@pytest.mark.thorough
def test_layers_of_a_scan_share_too():
    def model(params, x):
        return jax.lax.scan(
            lambda x, p: (jnp.tanh(x @ p["q"]["kernel"]), attention(p | {"q": PARAMS["q"]}, x)),
            x,
            params,
        )

    q, k, v, _ = hessians(calibrate(model, jax.tree.map(lambda w: np.stack([w, w]), PARAMS)))
    assert q is k is v
    assert_close(k, np.stack([moments(X), moments(np.tanh(X @ PARAMS["q"]["kernel"]))]))


def test_one_input_in_another_order_is_not_shared():
    def model(params, x):
        q, k, v, o = (params[name]["kernel"] for name in "qkvo")
        return x @ q, x @ k[::-1], x @ v, 2 * x @ v, x @ o

    q, k, v, o = hessians(calibrate(model))
    assert q is o
    assert_close([k, v], [moments(X[..., ::-1]), moments(np.stack([X, 2 * X]))])


@pytest.mark.thorough
def test_sharing_ends_when_a_batch_takes_another_path():
    def model(params, x):
        return [
            (x if len(x) == 40 else n * x) @ params[name]["kernel"]
            for n, name in zip((1, 2, 2, 3), "qkvo", strict=True)
        ]

    for n, hessian in zip(
        (1, 2, 2, 3), hessians(calibrate(model, batches=[X[0], X[1, :9]])), strict=True
    ):
        assert_close(hessian, moments(np.concatenate([X[0], n * X[1, :9]])))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", sampled([AxisType.Explicit, AxisType.Auto]))
def test_hessians_are_spread_over_the_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    params = jax.device_put(PARAMS, NamedSharding(mesh, jax.P(None, "b")))

    def model(params, x):
        return [x @ params[name]["kernel"] for name in "qk"]

    with jax.set_mesh(mesh):
        seen = calibrate(model, params)
        q = jaxq.quantize_tree(params, ONE_RULE, method="gptq", calibration=seen)
    assert {h.addressable_shards[0].data.shape for h in hessians(seen, "qk")} == {(8, 32)}
    assert_close(seen["q/kernel"].second_moments, moments(X))
    on_host = jaxq.quantize_tree(PARAMS, ONE_RULE, method="gptq", calibration=seen)
    assert_close(jaxq.dequantize(q), jaxq.dequantize(on_host), 0.3)


@pytest.mark.parametrize("name", ["seen.safetensors", "orbax"])
def test_a_saved_calibration_holds_all_that_it_did(seen, name, tmp_path):
    jaxq.save_calibration(tmp_path / name, seen)
    loaded = jaxq.load_calibration(tmp_path / name)
    assert list(loaded) == list(seen) and len(set(map(id, hessians(loaded)))) == 2

    def uses(calibration):
        q = jaxq.quantize_tree(PARAMS, ONE_RULE, method="gptq", calibration=calibration)
        y = jaxq.with_qarrays(attention, activations="int4", calibration=calibration)(q, X[0])
        return q, y, [vars(each) for each in calibration.values()]

    assert_same_bits(uses(loaded), uses(seen))


@pytest.mark.thorough
def test_a_saved_calibration_plans_as_it_did(seen, tmp_path):
    jaxq.save_calibration(tmp_path / "seen.safetensors", seen)
    loaded = jaxq.load_calibration(tmp_path / "seen.safetensors", attention, X)
    ours, theirs = (jaxq.plan(PARAMS, 7, ["int4", "int8"], c, scaling=None) for c in (loaded, seen))
    assert ours == theirs


def test_bad_files_and_arguments(tmp_path):
    path = tmp_path / "seen.safetensors"
    options = {"hessians": False, "progress": False}
    jaxq.save_calibration(
        path, jaxq.calibrate(lambda p, x: x @ p["q"]["kernel"], PARAMS, X, **options)
    )
    with pytest.raises(ValueError, match=r"load_calibration\(path, fn, batches\)"):
        jaxq.plan(PARAMS, 9, ["int8"], jaxq.load_calibration(path))
    with pytest.raises(ValueError, match="fn and batches go together"):
        jaxq.load_calibration(path, attention)
    with pytest.raises(TypeError, match=r"must come from jaxq\.calibrate"):
        jaxq.save_calibration(path, PARAMS)
    tree = jaxq.load(path)
    for stored, message in [
        (PARAMS, "not a calibration"),
        (tree | {"jaxq.calibration": 9}, "upgrade jaxq"),
        (tree | {"hessians": [np.eye(3)]}, "damaged.*do not fit"),
        (tree | {"weights": [1]}, "damaged"),
    ]:
        jaxq.save(path, stored)
        with pytest.raises(ValueError, match=message):
            jaxq.load_calibration(path)
