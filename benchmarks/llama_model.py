"""Llama in Flax Linen, with the weights of SmolLM2. It knows nothing of quantization."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax import lax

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


def rotate(x, positions, theta):
    """Rotary positions for x [heads, tokens, d], which pair entry i with entry i + d / 2."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * theta ** -(jnp.arange(half) / half)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, cache, layer, position):
        config, length = self.config, len(x)
        size = config.width // config.heads

        def heads(name, count):
            return linear(count * size, name)(x).reshape(length, count, size).swapaxes(0, 1)

        positions = position + jnp.arange(length)
        query = rotate(heads("q_proj", config.heads), positions, config.rope_theta)
        key = rotate(heads("k_proj", config.kv_heads), positions, config.rope_theta).mT
        value = heads("v_proj", config.kv_heads)
        if cache is not None:
            lead = () if layer is None else (layer,)
            cache = tuple(
                lax.dynamic_update_slice(old, lax.expand_dims(new, range(len(lead))), lead + at)
                for old, new, at in zip(
                    cache, (key, value), ((0, 0, position), (0, position, 0)), strict=True
                )
            )
            key, value = (each[lead] for each in cache)
        scores = query.reshape(config.kv_heads, -1, size) @ key / size**0.5
        is_past = jnp.arange(key.shape[2]) <= positions[:, None]
        weights = nn.softmax(jnp.where(is_past, scores.reshape(config.heads, length, -1), -1e30))
        mixed = (weights.reshape(scores.shape) @ value).reshape(query.shape).swapaxes(0, 1)
        return linear(config.width, "o_proj")(mixed.reshape(length, -1)), cache


class Mlp(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        gate, up = (linear(self.config.hidden, name)(x) for name in ("gate_proj", "up_proj"))
        return linear(self.config.width, "down_proj")(nn.silu(gate) * up)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, state, layer, position):
        x, cache = state
        normed = nn.RMSNorm(1e-5, name="input_layernorm")(x)
        mixed, cache = Attention(self.config, name="self_attn")(normed, cache, layer, position)
        x += mixed
        normed = nn.RMSNorm(1e-5, name="post_attention_layernorm")(x)
        return (x + Mlp(self.config, name="mlp")(normed), cache), None


class Llama(nn.Module):
    config: Config = Config()
    scanned: bool = False

    @nn.compact
    def __call__(self, tokens, cache=None, position=0, last_only=True):
        """The logits for one sequence. With a KV cache: those of its last token, and the cache."""
        config = self.config
        words = nn.Embed(config.vocabulary, config.width, name="embed_tokens")
        x = words(tokens)
        if self.scanned:
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            blocks = nn.scan(Block, in_axes=(0, nn.broadcast), length=config.layers, **options)
            layers = jnp.arange(config.layers)
            (x, updated), _ = blocks(config, name="layers")((x, cache), layers, position)
        else:
            updated = list(cache or [None] * config.layers)
            for i in range(config.layers):
                block = Block(config, name=f"layers_{i}")
                (x, updated[i]), _ = block((x, updated[i]), None, position)
        x = nn.RMSNorm(1e-5, name="norm")(x[-1:] if cache is not None and last_only else x)
        logits = jnp.einsum("td,vd->tv", x, jnp.asarray(words.embedding))
        return logits if cache is None else (logits, updated)

    def empty_cache(self, length):
        """Keys and values, laid out so that neither product transposes them."""
        config, size = self.config, self.config.width // self.config.heads

        def stack(*layers):
            lead = *layers, config.kv_heads
            return jnp.zeros((*lead, size, length)), jnp.zeros((*lead, length, size))

        return stack(config.layers) if self.scanned else [stack() for _ in range(config.layers)]


def describe_in_gguf(writer, config, context_length):
    writer.add_context_length(context_length)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.hidden)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(1e-5)


def stacked(variables):
    """The variables of the scanned model."""
    params = dict(variables["params"])
    layers = [params.pop(f"layers_{i}") for i in range(len(params) - 2)]
    return {"params": params | {"layers": jax.tree.map(lambda *x: jnp.stack(x), *layers)}}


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
