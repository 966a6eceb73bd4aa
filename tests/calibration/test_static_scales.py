"""Searched clipping and smoothing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support import assert_close, assert_same_bits, floats, kernels_of, normal, sampled, sqnr_db

import jaxq

pytestmark = pytest.mark.unoptimized


def linear(params, x):
    return x @ params["kernel"]


def scanned(params, x):
    return jax.lax.scan(lambda _, pair: (None, pair[0] @ pair[1]), None, (x, params["kernel"]))[1]


def calibrate(fn, params, x, **options):
    return jaxq.calibrate(fn, params, [x], progress=False, **options)


def with_outliers(*shape):
    return normal(*shape, seed=1) * np.where(np.arange(shape[-1]) % 29 == 3, 300, 1).astype("f4")


def smoothed(fn, params, x, format="int8", **options):
    seen = calibrate(fn, params, x, hessians="method" in options)
    return jaxq.quantize_tree(params, format, smooth=True, calibration=seen, **options)


def static(fn, q, x):
    seen = calibrate(fn, q, x, hessians=False)
    return jax.jit(jaxq.with_qarrays(fn, activations="int8", calibration=seen))


@pytest.mark.parametrize("format", sampled(["uint4-asym", "int4"]))
def test_clipping_is_close_to_the_best_limit(format):
    x = np.random.default_rng(0).laplace(size=(2048, 64)).astype("f4")
    q = jaxq.quantize_tree({"kernel": np.eye(64, dtype="f4")}, "int8")
    seen = calibrate(linear, q, x, hessians=False)
    rules = (jaxq.Rule("*", format, scaling=scaling) for scaling in (None, "range"))
    runs = (jaxq.with_qarrays(linear, activations=rule, calibration=seen) for rule in rules)
    searched, whole = (sqnr_db(x, jax.jit(run)(q, x)) for run in runs)
    low, high = (-8, 7) if format == "int4" else (-7, 8)
    best = max(sqnr_db(x, np.rint(x / s).clip(low, high) * s) for s in np.linspace(0.3, 2, 50))
    assert searched > best - 0.4 > whole + 3


def test_each_layer_is_clipped_on_its_own_and_floats_are_not():
    x = np.stack([normal(2048, 64), normal(2048, 64) * 100])
    q = jaxq.quantize_tree({"kernel": np.stack([np.eye(64, dtype="f4")] * 2)}, "int8")
    seen = calibrate(scanned, q, x, hessians=False)
    runs = (jaxq.with_qarrays(scanned, activations=f, calibration=seen) for f in ("int3", "fp8"))
    y, as_fp8 = (floats(jax.jit(run)(q, x)) for run in runs)
    assert y[0].max() < 0.7 * x[0].max()
    assert y[1].max() == pytest.approx(100 * y[0].max(), rel=0.15)
    assert np.abs(as_fp8[0]).max() == pytest.approx(np.abs(x[0]).max())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("format", "options"),
    sampled(
        [
            ("int8", {"method": "gptq"}),
            ("int8", {}),
            ("int8-h32", {}),
            ("int6-g32", {"method": "gptq"}),
        ],
        4,
    ),
)
def test_smoothing_lessens_the_error_of_static_scales(format, options):
    params, x = {"kernel": normal(64, 32)}, with_outliers(256, 64)
    params["kernel"][3::29] /= 300  # so that every input matters
    plain, q = jaxq.quantize_tree(params, format), smoothed(linear, params, x, format, **options)
    run, exact = static(linear, q, x), linear(params, x)
    before, after = sqnr_db(exact, static(linear, plain, x)(plain, x)), sqnr_db(exact, run(q, x))
    assert after > before + 15
    assert kernels_of(run, q, x) <= {"native_integer", "narrow_dot"}
    assert sqnr_db(params["kernel"], q["kernel"]) > 28
    assert_close(x @ q["kernel"], x @ floats(q["kernel"]))


@pytest.mark.optimized
def test_the_parts_of_a_smoothed_array():
    q = smoothed(linear, {"kernel": normal(64, 32)}, with_outliers(256, 64))["kernel"]
    factors = np.asarray(q.input_scale)
    assert (
        np.flatnonzero(factors != 1).tolist() == [3, 32, 61] and (np.log2(factors) % 1 == 0).all()
    )
    np.testing.assert_array_equal(floats(q), floats(q.values) * np.asarray(q.scale) * factors)
    rebuilt = jaxq.QArray.from_parts(q.values, q.scale, "int8", axis=0, input_scale=factors)
    assert_same_bits(rebuilt, q)
    assert "smoothed" in repr(q)


@pytest.mark.thorough
def test_it_is_left_out_where_it_does_not_help():
    params, x = {"kernel": normal(2, 64, 32)}, np.stack([normal(256, 64), with_outliers(256, 64)])
    q = smoothed(scanned, params, x)
    assert [(layer != 1).any() for layer in q["kernel"].input_scale] == [False, True]
    assert_close(jaxq.with_qarrays(scanned)(q, x), scanned(jaxq.dequantize(q), x))
    first = {"kernel": params["kernel"][0]}
    assert_same_bits(smoothed(linear, first, x[0]), jaxq.quantize_tree(first, "int8"))


@pytest.mark.thorough
@pytest.mark.optimized
def test_a_smoothed_weight_moves_and_multiplies_like_any_other():
    x = with_outliers(8, 64)
    a = smoothed(linear, {"kernel": normal(64, 32)}, x, "int4-g16")["kernel"]
    b = jaxq.quantize(normal(64, 32, seed=2), "int4-g16", axis=0)
    for move in (
        lambda a, b: a[16:50, 3:],
        lambda a, b: a.reshape(2, 32, 32).transpose(1, 0, 2).reshape(64, 32),
        lambda a, b: a[np.random.default_rng(0).permutation(64)],
        lambda a, b: jnp.concatenate([a, b], 1),
        lambda a, b: jnp.concatenate([b, a])[32:96].T,
    ):
        q, expected = jaxq.rearrange(move)(a, b), move(floats(a), floats(b))
        np.testing.assert_array_equal(floats(q), expected)
        rows = x[:, : len(expected)]
        assert_close(rows @ q, rows @ expected)
        assert_close(
            jaxq.with_qarrays(lambda a, b, f=move, x=rows: x @ f(a, b))(a, b), rows @ expected
        )
    assert_close(jax.export.export(jax.jit(jaxq.dequantize))(a).call(a), floats(a), 0)
    assert jaxq.report({"kernel": a}, {"kernel": normal(64, 32)}).rows[0].nbytes == a.nbytes


@pytest.mark.thorough
def test_a_convolution():
    model, x = nn.Conv(8, (3,)), with_outliers(4, 16, 32)
    q = smoothed(model.apply, {"params": {"kernel": normal(3, 32, 8), "bias": normal(8)}}, x)
    assert q["params"]["kernel"].input_scale is not None
    assert_close(jaxq.with_qarrays(model.apply)(q, x), model.apply(jaxq.dequantize(q), x))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh(kind):
    mesh, w, x = jax.make_mesh((2,), ("a",), (kind,)), normal(64, 32), with_outliers(256, 64)
    sharded = {"kernel": jax.device_put(w, NamedSharding(mesh, jax.P(None, "a")))}
    with jax.set_mesh(mesh):
        q = smoothed(linear, sharded, x, method="gptq")
        y = static(linear, q, x)(q, x)
    assert q["kernel"].input_scale is not None and sqnr_db(x @ w, y) > 35


def test_refusals():
    params, x = {"kernel": normal(64, 32)}, with_outliers(256, 64)
    with pytest.raises(ValueError, match="smooth=True and a calibration go together"):
        jaxq.quantize_tree(params, "int8", smooth=True)
    seen = calibrate(linear, params, x, hessians=False)
    run = jaxq.with_qarrays(linear, activations="int8", calibration=seen)
    with pytest.raises(ValueError, match=r"smoothed otherwise.*calibrate the quantized tree"):
        run(jaxq.quantize_tree(params, "int8", smooth=True, calibration=seen), x)
