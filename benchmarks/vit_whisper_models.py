"""ViT and Whisper in plain JAX, on the published tensors as they are named."""

import types

import jax
import jax.numpy as jnp
from jax import lax

HEAD_SIZE = 64


def dense(params, name, x):
    return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", 0)


def norm(params, name, x, epsilon=1e-5):
    x = jax.nn.standardize(x, epsilon=epsilon)
    return x * params[f"{name}.weight"] + params[f"{name}.bias"]


def attention(params, names, x, memory, is_causal=False):
    heads = (
        dense(params, name, y).reshape(*y.shape[:2], -1, HEAD_SIZE)
        for name, y in zip(names, (x, memory, memory), strict=False)
    )
    mixed = jax.nn.dot_product_attention(*heads, is_causal=is_causal)
    return dense(params, names[3], mixed.reshape(x.shape))


def mlp(params, first, second, x):
    return dense(params, second, jax.nn.gelu(dense(params, first, x), approximate=False))


def convolved(params, name, x, stride, padding):
    """From [batch, channels, ...] to the same."""
    kernel, spatial = params[f"{name}.weight"], x.ndim - 2
    y = lax.conv_general_dilated(x, kernel, [stride] * spatial, [(padding, padding)] * spatial)
    return y + params[f"{name}.bias"].reshape(-1, *[1] * spatial)


def classify(params, images):
    """The logits of [batch, 3, 224, 224] images."""
    x = convolved(params, "vit.embeddings.patch_embeddings.projection", images, 16, 0)
    first = jnp.tile(params["vit.embeddings.cls_token"], (len(x), 1, 1))
    x = jnp.concatenate([first, lax.collapse(x, 2).mT], 1)
    x += params["vit.embeddings.position_embeddings"]
    parts = "attention.query", "attention.key", "attention.value", "output.dense"
    for layer in (f"vit.encoder.layer.{i}" for i in range(12)):
        y = norm(params, f"{layer}.layernorm_before", x, 1e-12)
        x += attention(params, [f"{layer}.attention.{part}" for part in parts], y, y)
        y = norm(params, f"{layer}.layernorm_after", x, 1e-12)
        x += mlp(params, f"{layer}.intermediate.dense", f"{layer}.output.dense", y)
    return dense(params, "classifier", norm(params, "vit.layernorm", x[:, 0], 1e-12))


def transcribe(params, spectrograms, tokens):
    """The logits after each token, for [batch, 80, 3000] log-mel spectrograms."""

    def layers(side, x, memory=None):
        x += params[f"model.{side}.embed_positions.weight"][: x.shape[1]]
        for layer in (f"model.{side}.layers.{i}" for i in range(4)):
            for kind in ("self_attn", "encoder_attn")[: 1 + (memory is not None)]:
                y, is_own = norm(params, f"{layer}.{kind}_layer_norm", x), kind == "self_attn"
                names = [f"{layer}.{kind}.{part}_proj" for part in ("q", "k", "v", "out")]
                x += attention(
                    params, names, y, y if is_own else memory, is_own and side == "decoder"
                )
            y = norm(params, f"{layer}.final_layer_norm", x)
            x += mlp(params, f"{layer}.fc1", f"{layer}.fc2", y)
        return norm(params, f"model.{side}.layer_norm", x)

    x, words = spectrograms, params["model.decoder.embed_tokens.weight"]
    for stride in 1, 2:
        x = jax.nn.gelu(convolved(params, f"model.encoder.conv{stride}", x, stride, 1), False)
    return layers("decoder", words[tokens], layers("encoder", x.mT)) @ words.T


vit, whisper = (
    types.SimpleNamespace(REPOSITORY=name, variables_from_tensors=dict, apply=apply)
    for name, apply in [
        ("google/vit-base-patch16-224", classify),
        ("openai/whisper-tiny", transcribe),
    ]
)
