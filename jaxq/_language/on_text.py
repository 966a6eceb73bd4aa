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
from jaxq._interpreter.survey import Findings, survey_tree
from jaxq._language import decoder
from jaxq._language.text import windows_of
from jaxq._models.fit import fit
from jaxq._models.leaf_plan import LeafPlan
from jaxq._models.rearrange import rearrange
from jaxq._qarray.qarray import QArray
from jaxq._report.compare import compare
from jaxq._report.comparison import Comparison
from jaxq._trees.paths import Leaf, Structure, flatten
from jaxq._trees.rules import Rule, Rules

_WINDOW_LENGTH = 512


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
        most = self._config.positions if self._config else _WINDOW_LENGTH
        length, tokenizer = options.window_length or min(_WINDOW_LENGTH, most), options.tokenizer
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
        return decoder.run(self._config, self._published(self._source, tree), tokens)

    def findings(self, leaves: Sequence[Leaf], structure: Structure) -> dict[int, Findings]:
        leaves = [_abstract(leaf) for leaf in leaves]
        return survey_tree(lambda tree: self.fn(tree, self.batches[0]), leaves, structure)

    def fitted(
        self, plans: Sequence[LeafPlan], structure: Structure, activations: Rules | None
    ) -> dict[tuple[str, ...], QArray]:
        """By their keys, the weights that the plans quantize. `fit` reads each when it needs it."""
        values = (p.leaf.value if p.quantizes else read_all(p.leaf.value) for p in plans)
        taken = {p.leaf.keys: p for p in plans if p.quantizes}
        rules = [
            dataclasses.replace(p.rule, pattern=glob.escape(p.leaf.path))
            for p in taken.values()
            if p.rule
        ]
        result = fit(
            self.fn, structure.unflatten(values), rules, self.batches, activations=activations
        )
        return {leaf.keys: leaf.value for leaf in flatten(result)[0] if leaf.keys in taken}

    def compare(self, quantized: Checkpoint, activations: Rule | None, shares: bool) -> Comparison:
        """Without `activations`, they are rounded as the quantized checkpoint's config asks."""
        trees = [jax.device_put(read_all(unboxed(x.tree))) for x in (self._source, quantized)]
        rules: Any = activations and [activations]
        if rules is None and quantized.published:
            asked = dynamic_activations(quantized).items()
            rules = [Rule(glob.escape(name), format) for name, format in asked]
        fn = self._own
        if self._config:
            trees = self._with_same_names(quantized, trees)
            fn = functools.partial(decoder.run, self._config)
        assert fn is not None

        def next_tokens(tokens: jax.Array) -> jax.Array:
            return jnp.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-1)

        rules = rules if any(rule.format for rule in rules or ()) else None
        options: Any = {"labels": next_tokens, "activations": rules, "shares": shares}
        return compare(fn, trees[0], trees[1], self.batches, logits=True, **options)

    def _published(self, checkpoint: Checkpoint, tree: Any) -> dict[str, Any]:
        """The tensors under their Hugging Face names, and in that layout."""
        assert self._config
        tensors = {name: leaf.value for name, leaf in named_leaves(tree).items()}
        if not any(map(is_gguf, checkpoint.files)):
            return tensors
        shapes = decoder.tensor_shapes(self._config, "output.weight" in tensors)
        return gguf_model.as_published(checkpoint.name, tensors, shapes)

    def _with_same_names(self, quantized: Checkpoint, trees: list[Any]) -> list[dict[str, Any]]:
        """The original's names for both. One of them may store a tied head, and the other not."""
        assert self._config
        published = [
            rearrange(functools.partial(self._published, each))(tree)
            if any(map(is_gguf, each.files))
            else self._published(each, tree)
            for each, tree in zip((self._source, quantized), trees, strict=True)
        ]
        names = {decoder.short_name(name): name for tree in published for name in tree}
        both = [decoder.model_tensors(self._config, tree) for tree in published]
        for tree in both if any(decoder.HEAD in tree for tree in both) else ():
            tree.setdefault(decoder.HEAD, tree.get("wte.weight", tree.get("embed_tokens.weight")))
        return [{names[name]: x for name, x in tree.items()} for tree in both]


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
