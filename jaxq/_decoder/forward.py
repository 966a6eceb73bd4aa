"""A decoder's forward pass, on its published tensors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._decoder.config import Config, Layer
from jaxq._numerics.blocks import Shape

HEAD = "lm_head.weight"

# tensor(name, *shape) gives float32.
Tensor = Callable[..., jax.Array]


@functools.cache
def tensor_shapes(config: Config, has_head: bool) -> dict[str, Shape]:
    """By name, without a prefix such as `model.`."""
    shapes: dict[str, Shape] = {}

    def tensor(name: str, *shape: int) -> jax.Array:
        return jnp.zeros(shapes.setdefault(name, shape), jnp.float32)

    jax.eval_shape(lambda: forward(config, tensor, jnp.zeros(1, int), has_head))
    return shapes


def forward(config: Config, tensor: Tensor, tokens: jax.Array, has_head: bool) -> jax.Array:
    is_gpt2, shape = config.family == "gpt2", (config.vocabulary, config.width)
    words = tensor("wte.weight" if is_gpt2 else "embed_tokens.weight", *shape)
    x = words.at[tokens].get(mode="fill", wrap_negative_indices=False)
    if is_gpt2:
        x += tensor("wpe.weight", config.positions, config.width)[: tokens.shape[-1]]
    if config.family.startswith("gemma"):
        x *= config.width**0.5
    for i, layer in enumerate(config.layers):
        block, prefix = (_gpt2_block, f"h.{i}.") if is_gpt2 else (_llama_block, f"layers.{i}.")
        x = block(config, layer, lambda name, *shape, p=prefix: tensor(p + name, *shape), x)
    x = _norm(config, tensor, "ln_f" if is_gpt2 else "norm", x)
    logits = jnp.tensordot(x, tensor(HEAD, *shape) if has_head else words, (-1, 1))
    return _capped(logits, config.logit_cap)


def _llama_block(config: Config, layer: Layer, tensor: Tensor, x: jax.Array) -> jax.Array:
    norm = functools.partial(_norm, config, tensor)

    def linear(name: str, x: jax.Array, outputs: int) -> jax.Array:
        y = jnp.tensordot(x, tensor(f"{name}.weight", outputs, x.shape[-1]), (-1, 1))
        return y + tensor(f"{name}.bias", outputs) if name.endswith(config.biased) else y

    def heads(kind: str, x: jax.Array, count: int) -> jax.Array:
        y = linear(f"self_attn.{kind}_proj", x, count * config.head_size)
        y = y.reshape(*x.shape[:-1], count, -1)
        if kind != "v" and config.family in ("qwen3", "gemma3_text"):
            y = norm(f"self_attn.{kind}_norm", y)
        return y if kind == "v" else _rotated(layer, y)

    has_four_norms, y = config.family in ("gemma2", "gemma3_text"), norm("input_layernorm", x)
    key, value = (heads(kind, y, config.kv_heads) for kind in "kv")
    y = _attention(config, layer, heads("q", y, config.heads), key, value)
    y = linear("self_attn.o_proj", y, config.width)
    x += norm("post_attention_layernorm", y) if has_four_norms else y
    y = norm("pre_feedforward_layernorm" if has_four_norms else "post_attention_layernorm", x)
    gate, up = (linear(f"mlp.{kind}_proj", y, config.hidden) for kind in ("gate", "up"))
    y = linear("mlp.down_proj", _activated(config, gate) * up, config.width)
    return x + (norm("post_feedforward_layernorm", y) if has_four_norms else y)


def _gpt2_block(config: Config, layer: Layer, tensor: Tensor, x: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array, outputs: int) -> jax.Array:
        return x @ tensor(f"{name}.weight", x.shape[-1], outputs) + tensor(f"{name}.bias", outputs)

    y = linear("attn.c_attn", _norm(config, tensor, "ln_1", x), 3 * config.width)
    y = _attention(config, layer, *jnp.split(y.reshape(*x.shape[:-1], -1, config.head_size), 3, -2))
    x += linear("attn.c_proj", y, config.width)
    y = linear("mlp.c_fc", _norm(config, tensor, "ln_2", x), config.hidden)
    return x + linear("mlp.c_proj", _activated(config, y), config.width)


def _norm(config: Config, tensor: Tensor, name: str, x: jax.Array) -> jax.Array:
    gain = tensor(f"{name}.weight", x.shape[-1])
    x = x - x.mean(-1, keepdims=True) if config.family == "gpt2" else x
    x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.epsilon)
    if config.family == "gpt2":
        return x * gain + tensor(f"{name}.bias", x.shape[-1])
    return x * (1 + gain if config.family.startswith("gemma") else gain)


def _activated(config: Config, x: jax.Array) -> jax.Array:
    if config.activation.startswith("gelu"):
        return jax.nn.gelu(x, approximate=config.activation != "gelu")
    return jax.nn.relu(x) if config.activation == "relu" else jax.nn.silu(x)


def _rotated(layer: Layer, x: jax.Array) -> jax.Array:
    """`x` is [..., tokens, heads, size]. Entry i is paired with entry i + size / 2."""
    assert layer.rope
    angles = jnp.arange(x.shape[-3], dtype=jnp.float32)[:, None, None] * layer.rope.frequencies
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return layer.rope.gain * jnp.concatenate(
        [first * cos - second * sin, second * cos + first * sin], -1
    )


def _attention(config: Config, layer: Layer, query: Any, key: Any, value: Any) -> jax.Array:
    *rows, _, size = query.shape
    query = query.reshape(*rows, config.kv_heads, -1, size)
    scores = layer.scale * jnp.einsum("...qhgd,...khd->...hgqk", query, key)
    distance = jnp.arange(rows[-1])[:, None] - jnp.arange(rows[-1])
    is_seen = (distance >= 0) & (distance < (layer.window or config.positions))
    weights = jax.nn.softmax(jnp.where(is_seen, _capped(scores, config.attention_cap), -np.inf))
    return jnp.einsum("...hgqk,...khd->...qhgd", weights, value).reshape(*rows, -1)


def _capped(x: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x
