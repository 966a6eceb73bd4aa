"""GPT-2 in Flax Linen, with the published weights. It knows nothing of quantization."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

REPOSITORY = "openai-community/gpt2"


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, cache, start):
        length, heads = len(x), self.config.heads
        qkv = nn.Dense(3 * self.config.width, name="c_attn")(x)
        query, key, value = qkv.reshape(length, 3, heads, -1).transpose(1, 2, 0, 3)
        if cache is not None:
            key, value = cache = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1)
                for old, new in zip(cache, (key, value), strict=True)
            )
        scores = jnp.einsum("hqd,hkd->hqk", query, key) / query.shape[-1] ** 0.5
        visible = jnp.arange(key.shape[1]) <= start + jnp.arange(length)[:, None]
        mixed = jnp.einsum("hqk,hkd->qhd", nn.softmax(jnp.where(visible, scores, -1e30)), value)
        return nn.Dense(self.config.width, name="c_proj")(mixed.reshape(length, -1)), cache


class Mlp(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(4 * self.config.width, name="c_fc")(x))
        return nn.Dense(self.config.width, name="c_proj")(hidden)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, cache, start):
        attended, cache = Attention(self.config, name="attn")(
            nn.LayerNorm(1e-5, name="ln_1")(x), cache, start
        )
        x += attended
        return x + Mlp(self.config, name="mlp")(nn.LayerNorm(1e-5, name="ln_2")(x)), cache


class GPT2(nn.Module):
    config: Config = Config()

    @nn.compact
    def __call__(self, tokens, cache=None, start=0):
        """The logits for one sequence of tokens at `start`, and the cache with those added."""
        config = self.config
        words = nn.Embed(config.vocabulary, config.width, name="wte")
        places = nn.Embed(config.positions, config.width, name="wpe")
        x = words(tokens) + places(start + jnp.arange(len(tokens)))
        new_cache = []
        for i, layer_cache in enumerate(cache or [None] * config.layers):
            x, layer_cache = Block(config, name=f"h_{i}")(x, layer_cache, start)
            new_cache.append(layer_cache)
        x = nn.LayerNorm(1e-5, name="ln_f")(x)
        # Embed.attend transposes the table, which XLA's CPU back end does by copying it.
        return jnp.einsum("td,vd->tv", x, jnp.asarray(words.embedding)), new_cache


def empty_cache(config, length):
    shape = (config.heads, length, config.width // config.heads)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.layers)]


def variables_from_tensors(tensors):
    """Linen variables from tensors with the published names."""
    params = {}
    for name, tensor in tensors.items():
        *modules, leaf = name.replace("h.", "h_", 1).split(".")
        if modules[-1] == "attn":  # the causal mask
            continue
        if leaf == "weight":
            leaf = {"wt": "embedding", "wp": "embedding", "ln": "scale"}.get(modules[-1][:2])
        params[(*modules, leaf or "kernel")] = tensor
    return {"params": unflatten_dict(params)}
