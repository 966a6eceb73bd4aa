"""Llama in Flax Linen, with the weights of SmolLM2. It knows nothing of quantization."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 49152
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    kv_heads: int = 3
    layers: int = 30
    rope_theta: float = 1e5


def linear(features, name):
    return nn.Dense(features, use_bias=False, name=name)


def rotate(x, theta):
    """Rotary positions for x [heads, tokens, d], which pair entry i with entry i + d / 2."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None] * theta ** -(jnp.arange(half) / half)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        config, length = self.config, len(x)
        size = config.width // config.heads

        def heads(name, count):
            return linear(count * size, name)(x).reshape(length, count, size).swapaxes(0, 1)

        query = rotate(heads("q_proj", config.heads), config.rope_theta)
        key = rotate(heads("k_proj", config.kv_heads), config.rope_theta)
        query = query.reshape(config.kv_heads, -1, length, size)
        scores = jnp.einsum("hgqd,hkd->hgqk", query, key) / size**0.5
        weights = nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30))
        mixed = jnp.einsum("hgqk,hkd->qhgd", weights, heads("v_proj", config.kv_heads))
        return linear(config.width, "o_proj")(mixed.reshape(length, -1))


class Mlp(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        gate, up = (linear(self.config.hidden, name)(x) for name in ("gate_proj", "up_proj"))
        return linear(self.config.width, "down_proj")(nn.silu(gate) * up)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        x += Attention(self.config, name="self_attn")(nn.RMSNorm(1e-5, name="input_layernorm")(x))
        return x + Mlp(self.config, name="mlp")(
            nn.RMSNorm(1e-5, name="post_attention_layernorm")(x)
        )


class Llama(nn.Module):
    config: Config = Config()

    @nn.compact
    def __call__(self, tokens):
        """The logits for one sequence of tokens."""
        words = nn.Embed(self.config.vocabulary, self.config.width, name="embed_tokens")
        x = words(tokens)
        for i in range(self.config.layers):
            x = Block(self.config, name=f"layers_{i}")(x)
        x = nn.RMSNorm(1e-5, name="norm")(x)
        return jnp.einsum("td,vd->tv", x, jnp.asarray(words.embedding))


def variables_from_tensors(tensors):
    """Float32 Linen variables from tensors with the published names."""
    params = {}
    for name, tensor in tensors.items():
        _, *modules, _ = name.replace("layers.", "layers_").split(".")
        if modules[-1].endswith("_proj"):
            leaf, tensor = "kernel", tensor.T
        else:
            leaf = "embedding" if tensor.ndim == 2 else "scale"
        params[(*modules, leaf)] = tensor.astype(jnp.float32)
    return {"params": unflatten_dict(params)}
