"""Unmodified NNX models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, assert_stays_packed, floats, is_qarray, normal

import jaxq
from jaxq import Rule, with_qarrays

pytestmark = pytest.mark.unoptimized

KEY, X = jax.random.key(0), normal(2, 5, 64)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(64, 32, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY)
        )
        self.head = nnx.Einsum("btd,dv->btv", (32, 7), rngs=rngs)

    def __call__(self, x):
        x = self.attention(self.dropout(self.norm(self.conv(x))))
        layer = nnx.remat(lambda layer, x: nnx.relu(layer(x)))
        x = nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, x)
        self.features = nnx.Intermediate(x)
        return self.head(x)


def quantized_and_float(model, format="int4-g32"):
    graphdef, state = nnx.split(model)
    state = jaxq.quantize_tree(state, format)
    return nnx.merge(graphdef, state, copy=True), nnx.merge(graphdef, jaxq.dequantize(state))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: with_qarrays(model)(x),
        lambda model, x: with_qarrays(model.__call__)(x),
        nnx.jit(with_qarrays(lambda model, x: model(x))),
    ],
    ids=["module", "method", "nnx.jit"],
)
def test_nnx_keeps_the_state_that_a_call_changes(call):
    model, reference = quantized_and_float(Network(nnx.Rngs(0)))
    weights = jax.tree.structure(nnx.state(model, nnx.Param))
    for _ in range(2):
        assert_close(call(model, X), reference(X))
    changing = nnx.Any(nnx.BatchStat, nnx.RngCount, nnx.Intermediate)
    assert_close(nnx.state(model, changing), nnx.state(reference, changing))
    assert jax.tree.structure(nnx.state(model, nnx.Param)) == weights


def test_nnx_weights_stay_packed():
    model, _ = quantized_and_float(Network(nnx.Rngs(0)), "mxfp4")
    graphdef, state = nnx.split(model)
    assert_stays_packed(with_qarrays(lambda state: nnx.merge(graphdef, state)(X)), state)


def test_nnx_decoding_loop():
    attention = nnx.MultiHeadAttention(4, 64, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache(X.shape)
    model, reference = quantized_and_float(attention)

    def decode(model):
        def step(model, x):
            return model, model(x[:, None])

        return nnx.scan(step, in_axes=(nnx.Carry, 1))(model, X)[1]

    assert_close(nnx.jit(with_qarrays(decode))(model), decode(reference))
    assert model.cache_index[...] == 5
    assert is_qarray(model.query.kernel.get_value())


def test_lora_over_a_quantized_base():
    layer = nnx.LoRALinear(64, 24, lora_rank=4, b_initializer=jax.random.normal, rngs=nnx.Rngs(0))
    model, reference = quantized_and_float(layer, "nf4-g64")
    assert is_qarray(model.kernel.get_value())

    def loss(model):
        return jnp.sin(model(X)).sum()

    adapters = nnx.DiffState(0, nnx.LoRAParam)
    gradients = nnx.jit(nnx.grad(with_qarrays(loss), argnums=adapters))(model)
    assert len(jax.tree.leaves(gradients)) == 2
    assert_close(gradients, nnx.grad(loss, argnums=adapters)(reference))


def test_a_closed_over_module_works_under_jax_transforms():
    model = jaxq.quantize_tree(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "int8")
    gradient = jax.jit(jax.grad(lambda x: with_qarrays(model)(x).sum()))(X)
    assert_close(gradient[0, 0], np.asarray(model.kernel.get_value()).sum(1))


def test_a_module_called_without_with_qarrays_names_it():
    layer = jaxq.quantize_tree(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "int8")
    with pytest.raises(TypeError, match="with_qarrays"):
        nnx.jit(lambda layer: layer(X))(layer)
    assert_close(layer(X), jaxq.dequantize(layer)(X))  # eagerly, NumPy dequantizes it


def tied():
    """Two layers with one kernel, and one layer that is there twice."""
    first, second, third = (nnx.Linear(64, 64, rngs=nnx.Rngs(seed)) for seed in range(3))
    second.kernel = first.kernel
    return nnx.Sequential(first, second, third, third)


def test_what_was_shared_is_still_one(tmp_path):
    model = jaxq.quantize_tree(tied(), "int8")
    jaxq.save(tmp_path / "model", model)
    for each in (
        model,
        jaxq.dequantize(model),
        jaxq.fake_quantize_tree(tied(), "int8"),
        jaxq.load(tmp_path / "model", like=tied()),
    ):
        first, second, third, fourth = each.layers
        assert first.kernel is second.kernel and first.bias is not second.bias and third is fourth
        assert_close(with_qarrays(each)(X), jaxq.dequantize(model)(X))
    assert jaxq.report(model, tied()).nbytes == 2 * (64 * 64 + 4 * 64) + 3 * 4 * 64


@pytest.mark.thorough
def test_a_shared_weight_is_calibrated_once_for_all_its_paths():
    calibration = jaxq.calibrate(lambda m, x: m(x), tied(), [X], progress=False)
    assert calibration["layers/0/kernel"].count == calibration["layers/1/kernel"].count == 20
    model = jaxq.quantize_tree(tied(), [Rule("layers/1/*", "int8"), "fp8"])
    assert str(model.layers[0].kernel.get_value().format) == "int8"
    run = with_qarrays(lambda m, x: m(x), activations="int8", calibration=calibration)
    assert_close(nnx.jit(run)(model, X), jaxq.dequantize(model)(X), 0.05)


def test_one_qarray_in_two_variables_follows_each_ones_rule():
    q = jaxq.quantize(normal(64, 8), "int8", axis=0)
    model = nnx.Dict(a=nnx.Param(q), c=nnx.Param(q))

    def fn(extra, model):
        return X @ model["a"][...], X @ model["c"][...], X @ extra["c"]

    exact, rounded = X @ floats(q), floats(jaxq.quantize(X, "int4")) @ floats(q)
    run = with_qarrays(fn, activations=[Rule("a", None), Rule("c", "int4")])
    assert_close(run({"c": q}, model=model), (exact, rounded, rounded))


def test_a_weight_that_is_cast_in_place_becomes_floats():
    def upcast(model):
        model.kernel.set_value(model.kernel.get_value().astype("float32"))

    model = jaxq.quantize_tree(nnx.Linear(64, 8, param_dtype="bfloat16", rngs=nnx.Rngs(0)), "int8")
    expected = np.asarray(model.kernel.get_value()).astype("float32")
    with_qarrays(upcast)(model)
    assert_close(model.kernel.get_value(), expected, 0)
