import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from support import assert_same_bits, floats, normal, sampled, spread

import jaxq
from jaxq import Rule

pytestmark = pytest.mark.unoptimized

PARAMS = {"kernel": normal(64, 16), "bias": normal(16)}


def gradient(rules, **options):
    def total(params):
        return sum(x.sum() for x in jaxq.fake_quantize_tree(params, rules, **options).values())

    return jax.jit(jax.grad(total))(PARAMS)


@pytest.mark.parametrize("format", sampled(["uint2-asym", "int4-g32-bf16", "fp8-bf16", "nf4-g64"]))
def test_nothing_clips_when_blocks_fit(format):
    assert all((leaf == 1).all() for leaf in gradient(format).values())


@pytest.mark.parametrize(
    ("rule", "low", "high"),
    [(Rule("kernel", "mxfp4"), -6, 6), (Rule("kernel", "int2", scaling="mse"), -2.5, 1.5)],
)
def test_the_gradient_is_zero_where_values_clip(rule, low, high):
    q = jaxq.quantize_tree(PARAMS, [rule])["kernel"]
    scaled = PARAMS["kernel"] / spread(floats(q.scale), q)
    inside, passed = (scaled >= low) & (scaled <= high), np.asarray(gradient([rule])["kernel"])
    clear = np.minimum(np.abs(scaled - low), np.abs(scaled - high)) > 0.03
    assert not inside[clear].all()
    np.testing.assert_array_equal(passed[clear], inside[clear])


@pytest.mark.optimized
def test_stochastic_rounding_follows_its_key():
    rules, key = [Rule("kernel", "int3", rounding="stochastic")], jax.random.key(0)
    rounded = jaxq.fake_quantize_tree(PARAMS, rules, key=key)
    assert_same_bits(rounded, jaxq.dequantize(jaxq.quantize_tree(PARAMS, rules, key=key)))
    other = jaxq.fake_quantize_tree(PARAMS, rules, key=jax.random.key(1))
    assert (rounded["kernel"] != other["kernel"]).any()
    assert (gradient(rules, key=key)["kernel"] == 1).all()


@pytest.mark.thorough
@pytest.mark.optimized
def test_training_recovers_and_quantizing_gives_the_trained_model():
    model, x = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(4)]), normal(64, 16)
    params = jax.jit(model.init)(jax.random.key(0), x)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 300))
    target = model.apply(params, x)

    def loss(params):
        rounded = jaxq.fake_quantize_tree(params, "int3")
        return ((model.apply(rounded, x) - target) ** 2).mean(), rounded

    @jax.jit
    def step(params, state):
        (value, rounded), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value, rounded

    state, losses = optimizer.init(params), []
    for _ in range(300):
        params, state, value, _ = step(params, state)
        losses.append(float(value))
    assert np.mean(losses[-20:]) < losses[0] / 2
    assert_same_bits(jaxq.dequantize(jaxq.quantize_tree(params, "int3")), step(params, state)[3])
