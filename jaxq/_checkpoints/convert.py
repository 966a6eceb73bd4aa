"""Quantizing one file into another."""

import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxq._checkpoints.hub import local_file
from jaxq._checkpoints.safetensors_file import check_destination
from jaxq._checkpoints.store import read_tree, write_tree
from jaxq._qarray.qarray import is_qarray
from jaxq._transforms.paths import flatten
from jaxq._transforms.quantize_tree import Step, plan_steps
from jaxq._transforms.rules import Rules


def convert(
    source: str,
    destination: pathlib.Path,
    rules: Rules,
    *,
    force: bool,
    progress: Callable[[list[Step]], Iterable[Step]],
) -> tuple[Any, Any]:
    """Returns the quantized tree and the source's. Other tensors and metadata pass through."""
    check_destination(destination)
    if destination.exists() and not force:
        raise FileExistsError(f"{destination} exists; pass --force to replace it")
    path = local_file(source)
    if destination.exists() and destination.samefile(path):
        raise ValueError(f"{destination} is the source, which is never changed; name another file")
    tree, metadata = read_tree(path)
    leaves, structure = flatten(tree)
    steps = plan_steps(leaves, structure, rules, None)
    quantized = structure.unflatten([_quantized(step) for step in progress(steps)])
    if not any(is_qarray(leaf.value) for leaf in flatten(quantized)[0]):
        raise ValueError(
            f"{source} has no weight that these rules quantize; `jaxq inspect` shows why each "
            "tensor is left alone, and --rule can name one"
        )
    write_tree(destination, quantized, metadata)
    return quantized, tree


def _quantized(step: Step) -> Any:
    result = step.apply()
    # Such a value makes the scale of its block NaN, and the scales are far fewer to read.
    if result is not step.leaf.value and np.isnan(np.asarray(result.scale)).any():
        raise ValueError(
            f"tensor {step.leaf.path!r} holds NaN or Inf; repair it, or keep it as it is with "
            f"--rule {step.leaf.path + '=none'!r}"
        )
    return result
