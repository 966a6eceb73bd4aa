"""`decoder`: the forward pass of the common language models, on their published tensors."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._checkpoints.exporters.exporter import BUFFERS, SOURCE_SCALES, named_leaves, quoted
from jaxq._checkpoints.hub import model_files
from jaxq._checkpoints.limits import read_json
from jaxq._language.config import Config, Layer, read_config
from jaxq._numerics.blocks import Shape

HEAD = "lm_head.weight"
_PREFIXES = re.compile(r"^(model\.|transformer\.|language_model\.)+")
_TOWERS = re.compile(r"(vision_tower|multi_modal_projector)\.")

# tensor(name, *shape) gives float32.
Tensor = Callable[..., jax.Array]


def decoder(
    config: str | os.PathLike[str] | Mapping[str, Any],
) -> Callable[[Any, ArrayLike], jax.Array]:
    """A published language model as `fn(tensors, tokens)`, for `fit`, `compare` and `calibrate`.

    It knows Llama, Mistral, Qwen2, Qwen3, Gemma 1 to 3 and GPT-2. `tensors` has the published
    names, as from `load`, and `tokens` is [..., length]. The result is float32 logits for every
    token. It has no KV cache, so it is for measuring, not for generating.

    Args:
        config: The model's folder or hf:// name, or the contents of its `config.json`.

    Raises:
        ValueError: The config has a key or a value whose meaning is not known.

    >>> import jaxq
    >>> fn = jaxq.decoder({"model_type": "gpt2", "n_layer": 2})
    >>> jaxq.decoder({"model_type": "gpt2", "alibi": True})
    Traceback (most recent call last):
    ValueError: cannot run the model of this config: the meaning of 'alibi' is not known; ...
    """
    return functools.partial(run, config_of(config))


def config_of(place: str | os.PathLike[str] | Mapping[str, Any]) -> Config:
    name = "this config" if isinstance(place, Mapping) else os.fspath(place)
    if not isinstance(place, Mapping):
        path = model_files(name, "config.json".__eq__) / "config.json"
        if not path.is_file():
            raise ValueError(
                f"{name} has no config.json; name the model's folder, as with --config"
            )
        place = read_json(path)
    try:
        return read_config(place)
    except (ArithmeticError, ValueError) as error:
        raise ValueError(
            f"cannot run the model of {name}: {error}; give a function of your own, as with "
            "--model module:function"
        ) from None


def short_name(name: str) -> str:
    """Without the prefixes that differ between the classes that save a model."""
    return _PREFIXES.sub("", name)


def is_unused(name: str) -> bool:
    return bool(BUFFERS.search(name) or SOURCE_SCALES.search(name) or _TOWERS.match(name))


@functools.cache
def tensor_shapes(config: Config, has_head: bool) -> dict[str, Shape]:
    """By short name."""
    shapes: dict[str, Shape] = {}

    def tensor(name: str, *shape: int) -> jax.Array:
        return jnp.zeros(shapes.setdefault(name, shape), jnp.float32)

    jax.eval_shape(lambda: _logits(config, tensor, jnp.zeros(1, int), has_head))
    return shapes


def model_tensors(config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """By short name. It raises unless they are just those that the config calls for."""
    found = {short_name(name): x for name, x in tensors.items() if not is_unused(short_name(name))}
    shapes = tensor_shapes(config, HEAD in found or not config.is_tied)
    missing, extra = sorted(shapes.keys() - found.keys()), sorted(found.keys() - shapes.keys())
    problems = [f"there is no {quoted(missing)}"] * bool(missing)
    problems += [f"it has no place for {quoted(extra)}"] * bool(extra)
    problems = (
        problems
        or [
            f"{name!r} has shape {tuple(found[name].shape)}, not {shape}"
            for name, shape in shapes.items()
            if tuple(found[name].shape) != shape
        ][:1]
    )
    if problems:
        raise ValueError(
            f"the tensors do not fit the config: {', and '.join(problems)}; use the published "
            "names, and the config of the same model"
        )
    return found


def run(config: Config, tree: Any, tokens: ArrayLike) -> jax.Array:
    tensors = model_tensors(config, {name: leaf.value for name, leaf in named_leaves(tree).items()})
    tokens = jnp.asarray(tokens)
    if not tokens.ndim or tokens.dtype.kind not in "iu" or tokens.shape[-1] > config.positions:
        raise ValueError(
            f"tokens must be integers, up to {config.positions:,} along the last axis; got "
            f"{tokens.dtype}{list(tokens.shape)}"
        )

    def tensor(name: str, *_: int) -> jax.Array:
        return jnp.asarray(tensors[name]).astype(jnp.float32)

    return _logits(config, tensor, tokens, HEAD in tensors)


def _logits(config: Config, tensor: Tensor, tokens: jax.Array, has_head: bool) -> jax.Array:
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
    assert layer.frequencies is not None
    angles = jnp.arange(x.shape[-3], dtype=jnp.float32)[:, None, None] * layer.frequencies
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return layer.gain * jnp.concatenate(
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
