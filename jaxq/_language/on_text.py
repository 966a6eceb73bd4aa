"""Fitting and comparing checkpoints on a text, as the command line does."""

import dataclasses
import functools
import glob
import importlib
import os
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq._checkpoints.containers.gguf_file import is_gguf
from jaxq._checkpoints.convert import unboxed
from jaxq._checkpoints.exporters import gguf_model
from jaxq._checkpoints.exporters.compressed_tensors_model import dynamic_activations
from jaxq._checkpoints.exporters.exporter import named_leaves
from jaxq._checkpoints.tensor import Checkpoint, abstract, read_all
from jaxq._decoder.config import Config
from jaxq._decoder.forward import tensor_shapes
from jaxq._interpreter.survey import Findings, survey_tree
from jaxq._language import decoder
from jaxq._language.text import windows_of
from jaxq._models.fit import fit
from jaxq._models.leaf_plan import LeafPlan, rules_by_path
from jaxq._models.rearrange import rearrange
from jaxq._qarray.qarray import QArray
from jaxq._report.compare import compare
from jaxq._report.comparison import Comparison
from jaxq._trees.paths import Leaf, Structure, flatten
from jaxq._trees.rules import Rule, Rules

_WINDOW_LENGTH = 512
_EMBEDDING = "embed_tokens.weight"


class TextOptions(NamedTuple):
    """As the command line names them. Each but `text` and `windows` may be None."""

    text: pathlib.Path
    windows: int
    window_length: int | None
    model: str | None
    config: str | None
    tokenizer: str | None


class TextModel:
    """A checkpoint's model as `fn(tree, tokens)`, and its `batches` of one window each."""

    def __init__(self, source: Checkpoint, options: TextOptions) -> None:
        place, self._source = options.config or source.name, source
        self._config = None if options.model else decoder.config_of(place)
        self._own = _imported(options.model) if options.model else None
        self._sources = self._gguf_sources(source)
        most = self._config.positions if self._config else _WINDOW_LENGTH
        length, tokenizer = options.window_length or min(_WINDOW_LENGTH, most), options.tokenizer
        if self._config and length > most:
            raise ValueError(f"--window-length is {length:,}, and the model takes only {most:,}")
        windows = windows_of(options.text.expanduser(), tokenizer or place, options.windows, length)
        if self._config and windows.max() >= self._config.vocabulary:
            raise ValueError(
                f"the tokenizer gives the token {windows.max()}, and the model has "
                f"{self._config.vocabulary}; name the model's own with --tokenizer"
            )
        self.batches = windows[:, None]

    def fn(self, tree: Any, tokens: jax.Array) -> jax.Array:
        if self._own:
            return self._own(tree, tokens)
        assert self._config
        tensors = gguf_model.as_published(self._sources, tree) if self._sources else tree
        return decoder.run(self._config, tensors, tokens)

    def findings(self, leaves: Sequence[Leaf], structure: Structure) -> dict[int, Findings]:
        leaves = [_abstract(leaf) for leaf in leaves]
        return survey_tree(lambda tree: self.fn(tree, self.batches[0]), leaves, structure)

    def fitted(
        self, plans: Sequence[LeafPlan], structure: Structure, activations: Rules | None
    ) -> dict[tuple[str, ...], QArray]:
        """By their keys, the weights that the plans quantize. `fit` reads each when it needs it."""
        values = (p.leaf.value if p.quantizes else read_all(p.leaf.value) for p in plans)
        tree, taken = structure.unflatten(values), {p.leaf.keys for p in plans if p.quantizes}
        result = fit(self.fn, tree, rules_by_path(plans), self.batches, activations=activations)
        return {leaf.keys: leaf.value for leaf in flatten(result)[0] if leaf.keys in taken}

    def compare(self, quantized: Checkpoint, activations: Rule | None, shares: bool) -> Comparison:
        """Without `activations`, they are rounded as the quantized checkpoint's config asks."""
        both, asked = (self._source, quantized), {}
        if activations is None:
            if dynamic_activations(self._source):
                raise ValueError(
                    f"{self._source.name} rounds its activations, and the original's are left in "
                    "floats; name the float model first, or pass --activations"
                )
            asked = dynamic_activations(quantized)
        trees, fn = [jax.device_put(read_all(unboxed(x.tree))) for x in both], self.fn
        if self._config:
            (first, names), (second, others) = map(self._by_short_name, both, trees)
            names, words = others | names, "wte.weight" if "wte.weight" in first else _EMBEDDING
            # One of them may store a tied head, and the other not.
            trees = [{names[key]: x.get(key, x[words]) for key in names} for x in (first, second)]
            asked = {names[key]: asked[name] for key, name in others.items() if name in asked}
            fn = functools.partial(_renamed, self._config, names)

        def next_tokens(tokens: jax.Array) -> jax.Array:
            return jnp.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-1)

        rules = [Rule(glob.escape(name), format) for name, format in asked.items()]
        rules = [activations] if activations and activations.format else rules
        options: Any = {"labels": next_tokens, "activations": rules or None, "shares": shares}
        return compare(fn, trees[0], trees[1], self.batches, logits=True, **options)

    def _gguf_sources(self, checkpoint: Checkpoint) -> Any:
        """None unless it is a GGUF."""
        if not self._config or not any(map(is_gguf, checkpoint.files)):
            return None
        shapes = tensor_shapes(self._config, "output.weight" in checkpoint.tree)
        return gguf_model.published_sources(checkpoint.name, shapes)

    def _by_short_name(self, checkpoint: Checkpoint, tree: Any) -> tuple[Any, dict[str, str]]:
        """The tensors in their Hugging Face layout, and their names in the checkpoint."""
        assert self._config
        tensors = {name: leaf.value for name, leaf in named_leaves(tree).items()}
        names = {decoder.short_name(name): name for name in tensors}
        if sources := self._gguf_sources(checkpoint):
            tensors = rearrange(functools.partial(gguf_model.as_published, sources))(tensors)
            names = {source.name: name for name, source in sources.items()}
        tensors = decoder.model_tensors(self._config, tensors)
        return tensors, {key: names[key] for key in tensors}


def _renamed(config: Config, names: dict[str, str], tree: Any, tokens: jax.Array) -> jax.Array:
    return decoder.run(config, {key: tree[name] for key, name in names.items()}, tokens)


def _abstract(leaf: Leaf) -> Leaf:
    return dataclasses.replace(leaf, value=abstract(leaf.value)) if leaf.is_array else leaf


def _imported(name: str) -> Callable[[Any, Any], Any]:
    module, _, function = name.rpartition(":")
    if not module or not function:
        raise ValueError(f"--model {name!r} is not module:function, such as my_model:logits")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    found = getattr(importlib.import_module(module), function, None)
    if not callable(found):
        raise ValueError(f"--model: {module} has no function {function!r}")
    return found
