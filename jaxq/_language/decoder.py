"""`decoder`: a published language model as a function of its tensors."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq._checkpoints.exporters.exporter import BUFFERS, SOURCE_SCALES, named_leaves, quoted
from jaxq._checkpoints.hub import model_files
from jaxq._checkpoints.limits import read_json
from jaxq._decoder.config import Config, read_config
from jaxq._decoder.forward import HEAD, forward, tensor_shapes

_PREFIXES = re.compile(r"^(model\.|transformer\.|language_model\.)+")
_TOWERS = re.compile(r"(vision_tower|multi_modal_projector)\.")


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

    return forward(config, tensor, tokens, HEAD in tensors)
