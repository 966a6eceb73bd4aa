"""What an exporter is, and what it gives."""

import pathlib
import re
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxq._calibration.ranges import check_transform
from jaxq._calibration.statistics import Calibration, check_calibration, ranges_for
from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.destination import FolderKind
from jaxq._checkpoints.schemes import compressed_tensors
from jaxq._checkpoints.schemes.common import Config, reciprocal
from jaxq._checkpoints.tensor import Checkpoint, Tensors, in_memory
from jaxq._formats.format import Format, element_of, is_mx
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import QArray, leaves_of
from jaxq._trees.conventions import Role
from jaxq._trees.paths import Leaf
from jaxq._trees.rules import Rule, Rules, assign_rules, format_of

# What a quantized source has for activations and the KV cache.
SOURCE_SCALES = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)$"
    r"|\.((q|k|v|kv|prob)_(scale|zero_point)|qscale_act)$"
)


class Inputs(NamedTuple):
    """`scales` are the static ones, by what follows the module's name."""

    format: Format
    scales: Tensors | None = None


def inputs_by_weight(
    weights: Mapping[str, Leaf], rules: Rules | None, calibration: Calibration | None
) -> dict[str, Inputs] | None:
    """As `with_qarrays` reads the same arguments. Each leaf is a QArray at the user's own path."""
    check_calibration(calibration)
    if rules is None:
        if calibration is not None:
            raise ValueError("a calibration only sets activations' scales; pass activations too")
        return None
    leaves, found = list(weights.values()), {}
    assigned = assign_rules(rules, leaves, [Role.WEIGHT] * len(leaves))
    for name, leaf, rule in zip(weights, leaves, assigned, strict=True):
        if rule is None or (format := format_of(rule)) is None:
            continue
        scalings = (None,) if calibration is None else (None, "mse", "range")
        if (rule.axis, rule.rounding) != (None, "nearest_even") or rule.scaling not in scalings:
            raise ValueError(
                f"rule {rule.pattern!r}: an engine rounds activations in its own way; leave out "
                "axis, scaling and rounding"
            )
        scales = None if calibration is None else _scales(_bounds(calibration, leaf, rule), format)
        found[name] = Inputs(format, scales)
    return found


def _bounds(calibration: Calibration, leaf: Leaf, rule: Rule) -> np.ndarray:
    """The widest of all uses, and of all experts in a stack, as engines keep only one."""
    ranges = ranges_for(calibration, leaf.path, leaf.value.shape)
    if ranges is None or not ranges.seen.any():
        raise ValueError(
            f"{leaf.path!r} saw no data in the calibration, so its activations have no static "
            "scale; calibrate the tree that you export, under these names, on batches that reach it"
        )
    check_transform(leaf, ranges)
    ranges = ranges if rule.scaling == "range" else ranges.clipped(Format.parse(rule.format or ""))
    return np.array([ranges.bounds[..., 0].min(), ranges.bounds[..., 1].max()], np.float32)


def _scales(bounds: np.ndarray, format: Format) -> Tensors:
    """Those that `with_qarrays` would use."""
    if format.two_level:
        tensor_scale = np.asarray(quantize(bounds, format).tensor_scale).reshape(1)
        return {".input_global_scale": in_memory(reciprocal(tensor_scale))}
    ends = leaves_of(quantize(bounds, format, scaling="range"))
    parts = {".input_scale": ends.scale, ".input_zero_point": ends.zero_point}
    return {name: in_memory(np.asarray(x)) for name, x in parts.items() if x is not None}


def static_inputs(name: str, q: QArray, scales: Tensors) -> Inputs | None:
    """Takes a weight's own from the `scales` of a quantized source, if it has any."""
    module, found = name.removesuffix(".weight"), {}
    for part in ("input_scale", "activation_scale", "qscale_act", "input_global_scale"):
        if (x := scales.get(f"{module}.{part}")) and x.size == 1:
            found[part] = scales.pop(f"{module}.{part}").reshape((1,))
    if not found:
        return None
    (part, scale), *_ = found.items()
    zero_point = scales.pop(f"{module}.input_zero_point", None)
    if q.format.two_level:
        divisor = scale if "global" in part else scale.map(reciprocal, (1,), np.float32)
        return Inputs(q.format, {".input_global_scale": divisor})
    if not element_of(q.format).is_integer:
        return Inputs(Format.parse("fp8"), {".input_scale": scale})
    if zero_point is None or not zero_point.read().any():
        return Inputs(Format.parse("int8"), {".input_scale": scale})
    return Inputs(
        Format.parse("int8-asym"), {".input_scale": scale, ".input_zero_point": zero_point}
    )


def dynamic_inputs(name: str, q: QArray, settings: Config) -> Inputs | None:
    """What the config of a quantized source asks for."""
    method, (along, _) = settings.get("quant_method"), q.format.block
    if method == "fp8" and settings.get("activation_scheme") == "dynamic":
        is_fp8 = element_of(q.format).bits == 8
        return Inputs(Format("fp8", block=(along, int(along > 0)))) if is_fp8 else None
    if method != "compressed-tensors":
        return None
    asked = compressed_tensors.input_scheme(name.removesuffix(".weight"), settings)
    if asked.get("dynamic") is not True:
        return None
    element = f"{'fp' if asked.get('type') == 'float' else 'int'}{asked.get('num_bits', 8)}"
    group = 0 if asked.get("strategy") in ("token", "tensor") else asked.get("group_size") or 0
    format = Format(
        element,
        block=(group, int(asked.get("strategy") != "tensor")),
        asymmetric=asked.get("symmetric") is False,
        scale_dtype="e8m0" if group and is_mx(q.format) else "f32",
    )
    return Inputs(format)


class Export(typing.NamedTuple):
    """A model that has passed its checks.

    Attributes:
        nbytes: Gives its size on disk.
        write: Writes it to a path that does not exist yet.
    """

    nbytes: Callable[[], int]
    write: Callable[[pathlib.Path], None]


class Options(typing.NamedTuple):
    """What an export is asked for, besides its weights and its base.

    Attributes:
        destination: Where it will be.
        activations: By weight, or None to keep what a quantized source does.
        engine: The one engine that it must be right in, or None for all.
        source: What is being converted, if the tree comes from a checkpoint.
    """

    destination: pathlib.Path
    activations: Mapping[str, Inputs] | None = None
    engine: str | None = None
    source: Checkpoint | None = None


class Exporter(typing.NamedTuple):
    """Writes a flat dict of weights for another runtime, with the rest taken from a base model.

    Attributes:
        open_base: From a path or an hf:// name. The base has the `files` that it is read from.
        adapted: Limits a conversion to what the runtime loads, given the base.
        exported: From Tensors and QArrays of Tensors, the base, and `Options`.
        budget_formats: What `--bits` chooses from.
        prepared: Gives a source's tensors the names and shapes that rules are to see.
        family: Equal for the names of weights that must have one format.
        options: The keywords of `save` that it takes.
        is_own: As in `Destination`.
        folder: Likewise.
    """

    open_base: Callable[[str], Any]
    adapted: Callable[[Conversion, Any], Conversion]
    exported: Callable[[Any, Any, Options], Export]
    budget_formats: tuple[str, ...]
    prepared: Callable[[Any, Any], Any] = lambda tree, base: tree
    family: Callable[[str], Hashable] = str
    options: tuple[str, ...] = ("base",)
    is_own: Callable[[pathlib.Path], bool] = lambda path: False
    folder: FolderKind | None = None
