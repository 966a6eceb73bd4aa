"""Converting one checkpoint into another: the checks, the plan, then the writing."""

import concurrent.futures
import dataclasses
import itertools
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxq._checkpoints import manifest, writers
from jaxq._checkpoints.containers import compressed_tensors_folder as export
from jaxq._checkpoints.destination import check_destination
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.layouts.select import refuse_loose_parts
from jaxq._checkpoints.plan import Plan, make_plan
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.stream import Observer, converted_tree
from jaxq._checkpoints.tensor import Checkpoint
from jaxq._transforms.rules import Rules

COMPRESSED_TENSORS = "compressed-tensors"


@dataclasses.dataclass(frozen=True)
class Target:
    """Where the result goes. `to` is a key of `WRITERS`, or `COMPRESSED_TENSORS`."""

    path: pathlib.Path
    to: str
    force: bool

    def check(self) -> None:
        is_export = self.to == COMPRESSED_TENSORS
        marker = export.WEIGHTS_FILE if is_export else writers.WRITERS[self.to].marker
        check_destination(self.path, marker, replace=self.force)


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


def open_source(source: str, target: Target, *, headers_only: bool) -> Checkpoint:
    target.check()
    is_export = target.to == COMPRESSED_TENSORS
    checkpoint = open_named(
        source, headers_only=headers_only, also=lambda name: is_export and export.is_carried(name)
    )
    _check_apart(checkpoint, target.path)
    refuse_bare_leaves(checkpoint, source)
    if checkpoint.published:
        refuse_loose_parts(checkpoint.tree, source)
    return export.exportable(checkpoint, source) if is_export else checkpoint


def plan_conversion(
    source: Checkpoint,
    target: Target,
    rules: Rules,
    *,
    float_dtype: np.dtype | None = None,
    drop_optimizer: bool = False,
) -> Plan:
    """With no rules and no `float_dtype`, only the container changes."""
    plan = make_plan(source, rules, float_dtype=float_dtype, drop_optimizer=drop_optimizer)
    if target.to == COMPRESSED_TENSORS:
        plan = export.adapted(plan)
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


def prepare(plan: Plan, target: Target, observer: Observer) -> Output:
    """Nothing is read or written until `write` is called."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    tree = converted_tree(plan, observer, pool)
    if target.to == COMPRESSED_TENSORS:
        folder = export.model_folder(tree, plan.source)

        def write_folder() -> None:
            with pool:
                folder.write(target.path, replace=target.force)

        return Output(tree, folder.nbytes, write_folder)
    contents = manifest.to_contents(tree, plan.source.metadata)

    def write() -> None:
        with pool:
            writers.write(target.path, contents, target.to, replace=target.force)

    return Output(tree, lambda: writers.WRITERS[target.to].size(contents), write)


def _check_apart(source: Checkpoint, destination: pathlib.Path) -> None:
    def places(path: pathlib.Path) -> set[pathlib.Path]:
        """Where a link is, and where it leads."""
        entry = path.parent.resolve() / path.name if path.is_symlink() else path.resolve()
        return {entry, path.resolve()}

    for file in filter(pathlib.Path.exists, source.files):
        pairs = list(itertools.product(places(file), places(destination)))
        if destination.exists() and destination.samefile(file):
            problem = "is the source"
        elif any(old.is_relative_to(new) for old, new in pairs):
            problem = "holds a part of the source"
        elif any(new.is_relative_to(old) for old, new in pairs):
            problem = "is inside the source"
        else:
            continue
        raise ValueError(f"{destination} {problem}, which is never changed; name another place")
