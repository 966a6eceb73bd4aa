"""Converting one checkpoint into another: the checks, the plan, then the writing."""

import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxq._checkpoints import export, manifest, writers
from jaxq._checkpoints.conversion import Conversion, Observer, conversion_of, converted_tree
from jaxq._checkpoints.destination import check_apart
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.schemes.select import refuse_loose_parts
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.target import Target
from jaxq._checkpoints.tensor import Checkpoint
from jaxq._models.leaf_plan import warn_of_guesses
from jaxq._trees.rules import Rules


@dataclasses.dataclass(frozen=True)
class Output:
    """A conversion that is ready to run.

    Attributes:
        tree: The result, unread.
        nbytes: Gives its size on disk.
        write: Reads, converts and writes it.
    """

    tree: Any
    nbytes: Callable[[], int]
    write: Callable[[], None]


def open_source(
    source: str, target: Target, base: str | None, *, headers_only: bool
) -> tuple[Checkpoint, Any]:
    """The checkpoint and, for an export, its base, which is the source unless one is named."""
    target.check()
    checkpoint = open_named(source, headers_only=headers_only)
    check_apart(checkpoint.files, target.path, "source")
    refuse_bare_leaves(checkpoint, source)
    if checkpoint.published:
        refuse_loose_parts(checkpoint.tree, source)
    if target.exporter is None:
        return checkpoint, None
    opened = export.open_base(target, base or checkpoint.name)
    tree = target.exporter.prepared(export.flat_tensors(checkpoint.tree), opened)
    return dataclasses.replace(checkpoint, tree=tree), opened


def plan_conversion(
    source: Checkpoint,
    base: Any,
    target: Target,
    rules: Rules,
    *,
    float_dtype: np.dtype | None = None,
    drop_optimizer: bool = False,
) -> Conversion:
    """With no rules and no `float_dtype`, only the container changes."""
    plan = conversion_of(source, rules, float_dtype=float_dtype, drop_optimizer=drop_optimizer)
    if target.exporter:
        plan = target.exporter.adapted(plan, base)
    if float_dtype is not None and not any(map(plan.dequantizes, plan.steps)):
        raise ValueError(
            f"the source has no quantized weight to turn into {float_dtype}; other tensors are "
            "never cast, and leaving out --format copies them"
        )
    if float_dtype is None and rules and not any(step.format for step in plan.steps):
        raise ValueError(
            "the source has no weight that these rules quantize; `jaxq inspect` shows why each "
            "tensor is left alone, and --rule can name one"
        )
    return plan


def prepare(
    plan: Conversion,
    base: Any,
    target: Target,
    activations: Rules | None,
    engine: str | None,
    observer: Observer,
) -> Output:
    """Nothing is written until `write` is called."""
    warn_of_guesses(plan.steps)
    pool = concurrent.futures.ThreadPoolExecutor(1)
    tree = converted_tree(plan, observer, pool)
    if target.exporter:
        model = export.exported(target, tree, base, activations, None, engine, plan.source)

        def write_model() -> None:
            with pool, target.draft() as draft:
                model.write(draft)

        return Output(tree, model.nbytes, write_model)
    contents = manifest.to_contents(tree, plan.source.metadata)

    def write() -> None:
        with pool:
            writers.write(target.draft, contents, target.to)

    return Output(tree, lambda: writers.WRITERS[target.to].size(contents), write)
