"""Whole models of other kinds, through every method and under JAX's other modes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_bits, assert_stays_packed, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

KEY, X = jax.random.key(0), normal(4, 16, 32)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.BatchNorm(False, axis_name="batch")(nn.Conv(32, 3)(x))


class Experts(nn.Module):
    @nn.compact
    def __call__(self, x):
        stacked = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        gates = nn.softmax(self.param("gates", nn.zeros, 4) + x[..., :4])
        return jnp.einsum("bte,ebtd->btd", gates, stacked(32)(jnp.stack([x] * 4)))


class Recurrent(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.MLP

    def __call__(self, x):
        return jax.lax.scan(lambda h, x: (self.cell(x, h), self.head(h)), jnp.zeros(32), x)[1]


def resnet():
    def one(variables, x):
        return Residual().apply(variables, x, mutable="batch_stats")

    return Residual().init(KEY, X[0]), jax.vmap(one, (None, 0), axis_name="batch")


def linen(model):
    return jax.jit(model.init)(KEY, X), model.apply


def equinox():
    model = Recurrent(eqx.nn.GRUCell(32, 32, key=KEY), eqx.nn.MLP(32, 32, 32, 0, key=KEY))
    return model, lambda model, x: jax.vmap(model)(x)


MODELS = {
    "batch statistics": resnet,
    "experts": lambda: linen(Experts()),
    "LSTM": lambda: linen(nn.RNN(nn.OptimizedLSTMCell(32))),
    "Equinox": equinox,
}


def run(fn, tree, x=X, **options):
    return eqx.filter_jit(jaxq.with_qarrays(fn, **options))(tree, x)


@pytest.mark.parametrize(
    "name, x64", sampled([(n, x64) for n in MODELS for x64 in (False, True)], 3)
)
def test_quantize_save_and_run(name, x64, tmp_path):
    with jax.enable_x64(x64):
        tree, fn = MODELS[name]()
        x = X.astype(np.float64 if x64 else np.float32)
        if x64 and name == "LSTM":
            tree, fn = linen(nn.RNN(nn.OptimizedLSTMCell(32, param_dtype=jnp.float64)))
        jaxq.save(tmp_path / "model", jaxq.quantize_tree(tree, "nvfp4"))
        quantized = jaxq.load(tmp_path / "model", like=tree)
        assert_close(run(fn, quantized, x), eqx.filter_jit(fn)(jaxq.dequantize(quantized), x))

        rows = jaxq.report(quantized, trace=lambda tree: fn(tree, x)).rows
        assert all(row.quantized == (len(row.shape) > 1) for row in rows if "bias" not in row.path)
        assert all(row.consumed_by and not row.fallbacks for row in rows if row.quantized)


@pytest.mark.thorough
@pytest.mark.parametrize("name", sampled(["LSTM", "experts", "Equinox", "batch statistics"], 4))
def test_calibrated_methods(name):
    tree, fn = MODELS[name]()
    x = X + 3 * X[..., :1]  # GPTQ gains where inputs are correlated
    expected = jax.tree.leaves(run(fn, tree, x))[0]

    def error(quantized, **options):
        actual = jax.tree.leaves(run(fn, quantized, x, **options))[0]
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    calibration = jaxq.calibrate(fn, tree, [x], progress=False)
    fitted = jaxq.quantize_tree(tree, "int4", method="gptq", calibration=calibration)
    assert error(fitted) < 0.7 * error(jaxq.quantize_tree(tree, "int4"))
    q = jaxq.quantize_tree(tree, "int8")
    assert error(q, activations="int8", calibration=calibration) < 0.1


def test_equinox_state():
    def layers():
        norm = eqx.nn.BatchNorm(32, "batch", mode="batch")
        return eqx.nn.Sequential([eqx.nn.Linear(32, 32, key=KEY), norm])

    def step(model, state):
        return jax.vmap(model, (0, None), (0, None), "batch")(X[0], state)

    model, state = eqx.nn.make_with_state(layers)()
    model = jaxq.quantize_tree(model, "mxfp4")
    assert_close(run(step, model, state), eqx.filter_jit(step)(jaxq.dequantize(model), state))


@pytest.mark.thorough
@pytest.mark.filterwarnings("error:.*donated")
@pytest.mark.parametrize("format", sampled(["nvfp4", "uint4-g32-asym"]))
def test_donated_weights_come_back_whole(format):
    variables, apply = linen(nn.RNN(nn.OptimizedLSTMCell(32)))
    quantized = jaxq.quantize_tree(variables, format)
    before, expected = jax.tree.map(jnp.copy, quantized), run(apply, quantized)
    assert_stays_packed(jaxq.with_qarrays(apply), quantized, X)

    step = jax.jit(jaxq.with_qarrays(lambda tree: (tree, apply(tree, X))), donate_argnums=0)
    after, actual = step(step(quantized)[0])
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(quantized))
    assert_same_bits(after, before)
    assert_close(actual, expected)
