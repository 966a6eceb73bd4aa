"""Unmodified Linen models."""

import flax.linen as nn
import gpt2_model
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_stays_packed, normal, sampled, temporary_bytes

import jaxq
from jaxq import Rule, with_qarrays

pytestmark = pytest.mark.unoptimized

KEY, X, IMAGE = jax.random.key(0), normal(2, 5, 64), normal(1, 6, 6, 32)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(64)(nn.MultiHeadAttention(4)(nn.LayerNorm()(x))), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return nn.scan(nn.remat(Layer), **options)()(x, None)[0]


class Tied(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(2048, 512)
        return embed.attend(embed(ids))


LINEN = {
    "Dense": (nn.Dense(24), X),
    "boxed": (nn.Dense(24, kernel_init=nn.with_partitioning(jax.random.normal, (None, "a"))), X),
    "DenseGeneral": (nn.DenseGeneral((3, 4), axis=(1, 2)), X),
    "Einsum": (nn.Einsum((64, 3, 4), "btd,dhe->bthe"), X),
    "attention": (nn.MultiHeadAttention(4), X),
    "Conv": (nn.Conv(8, (3, 3), strides=2), IMAGE),
    "large Conv": (nn.Conv(4000, (3, 3)), IMAGE),
    "ConvTranspose": (nn.ConvTranspose(8, (2, 2), strides=(2, 2)), IMAGE),
    "scan of remat": (Stack(), X),
}


@pytest.mark.parametrize("format", sampled(["mxfp4", "int8"]))
@pytest.mark.parametrize("name", sampled(LINEN, 3))
def test_linen(name, format):
    model, x = LINEN[name]
    variables = jax.jit(model.init)(KEY, x)
    quantized = jaxq.quantize_tree(variables, format)

    def with_gradient(apply):
        return jax.jit(lambda v: (apply(v, x), jax.grad(lambda x: jnp.sin(apply(v, x)).sum())(x)))

    expected = with_gradient(model.apply)(jaxq.dequantize(quantized))
    assert_close(with_gradient(with_qarrays(model.apply))(quantized), expected, 1e-4)
    assert_stays_packed(with_qarrays(model.apply), quantized, x)
    traced = jaxq.quantize_tree(variables, format, trace=lambda v: model.apply(v, x))
    assert jax.tree.structure(traced) == jax.tree.structure(quantized)


def test_a_grouped_convolution_dequantizes():
    model = nn.Conv(32, (3, 3), feature_group_count=32)
    quantized = jaxq.quantize_tree(jax.jit(model.init)(KEY, IMAGE), "int4-g32")
    expected = jax.jit(model.apply)(jaxq.dequantize(quantized), IMAGE)
    assert_close(jax.jit(with_qarrays(model.apply))(quantized, IMAGE), expected)


@pytest.mark.parametrize("ids", sampled([[7, 0, 2047, 7], [7]]))
def test_tied_embedding(ids):
    ids, apply = np.array(ids), with_qarrays(Tied().apply)
    quantized = jaxq.quantize_tree(jax.jit(Tied().init)(KEY, ids), Rule("*/embedding", "int4-g32"))
    assert_close(jax.jit(apply)(quantized, ids), Tied().apply(jaxq.dequantize(quantized), ids))
    assert temporary_bytes(apply, quantized, ids) < 2048 * 512


def test_linen_decoding_with_a_mutable_cache():
    model = nn.MultiHeadAttention(4, decode=True)
    variables = jaxq.quantize_tree(jax.jit(model.init)(KEY, X), "int4-g16")

    def decode(variables):
        def step(cache, x):
            return model.apply({**variables, **cache}, x[:, None], mutable="cache")[::-1]

        return jax.lax.scan(step, {"cache": variables["cache"]}, X.swapaxes(0, 1))

    assert_close(
        jax.jit(with_qarrays(decode))(variables), jax.jit(decode)(jaxq.dequantize(variables))
    )
    assert_stays_packed(with_qarrays(decode), variables)


@pytest.mark.thorough
def test_gpt2_decodes_token_by_token():
    model = gpt2_model.GPT2(
        gpt2_model.Config(vocabulary=50, positions=8, width=64, heads=4, layers=2)
    )
    tokens, cache = np.arange(6) * 7, gpt2_model.empty_cache(model.config, 8)
    quantized = jaxq.quantize_tree(jax.jit(model.init)(KEY, tokens), Rule("*", "nvfp4"))
    expected, _ = jax.jit(model.apply)(jaxq.dequantize(quantized), tokens)
    step = jax.jit(with_qarrays(model.apply))
    for position in range(len(tokens)):
        logits, cache = step(quantized, tokens[position, None], cache, position)
        assert_close(logits[0], expected[position])
