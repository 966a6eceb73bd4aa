"""`export_model`."""

import functools
import importlib
import importlib.util
import os
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints.destination import Destination
from jaxq._models.quantize_model import options_of
from jaxq._models.with_qarrays import Options
from jaxq._qarray.qarray import is_qarray
from jaxq._runtimes import checks, integers, patterns
from jaxq._runtimes import graph as g
from jaxq._runtimes.exported import ExportedModel, ExportedWeight
from jaxq._runtimes.front_end import FrontEnd
from jaxq._runtimes.graph import Graph
from jaxq._runtimes.runtime import Runtime, Use
from jaxq._runtimes.traced import Traced
from jaxq._trees.rules import Rules

_WRITERS = {".onnx": "onnx_writer", ".tflite": "litert_writer"}


def export_model(
    path: str | os.PathLike[str],
    fn: Callable[..., Any],
    tree: Any,
    *args: Any,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    force: bool = False,
) -> ExportedModel:
    """Writes a model for ONNX Runtime or LiteRT, with the very codes that its QArrays have.

    If the runtime is installed and the arguments are concrete, the file is run and compared with
    jaxq before it is moved into place.

    Args:
        path: A .onnx or .tflite file. They need the `onnx` and the `litert` extra.
        fn: `fn(tree, *args)` runs the float model. It is traced as by `jax.jit`.
        tree: The parameters, which are stored in the file.
        *args: Arrays, which may be abstract, or pytrees of them. Their leaves are the file's
            inputs, and those of the result are its outputs. ONNX takes symbolic shapes.
        activations: As in `with_qarrays`, in integers. Without it, nothing more is rounded.
        calibration: From `calibrate`, for static scales. Convolutions then pass integers on.
        force: Whether to replace a file that jaxq did not write.

    Raises:
        ValueError: The runtime cannot hold a format or an operation, or gave another result.
    """
    file = pathlib.Path(os.path.expanduser(path))
    if (suffix := file.suffix.lower()) not in _WRITERS:
        raise ValueError(f"{str(file)!r} must end in .onnx or .tflite, which chooses the runtime")
    if not callable(fn):
        raise TypeError(
            f"export_model needs a function, such as model.apply, got {type(fn).__name__}"
        )
    runtime: Runtime = importlib.import_module(f"{__package__}.{_WRITERS[suffix]}").RUNTIME
    destination = Destination(file, "anything" if force else "own", runtime.is_own)
    destination.check()
    is_replaced = file.is_file() and runtime.is_own(file)
    beside = Destination(
        file.with_name(f"{file.name}.data"), destination.replace, lambda _: is_replaced
    )
    options, inputs = _options(fn, tree, activations, calibration), jax.tree.leaves(args, is_qarray)
    if any(map(is_qarray, inputs)):
        raise ValueError(
            "an input is a QArray; put weights in the tree, and pass a cache in floats"
        )
    if suffix == ".tflite" and not g.is_static(*(n for x in inputs for n in np.shape(x))):
        raise ValueError("a .tflite file has fixed shapes; export one for each size, or use .onnx")

    # An accelerator's default would round the constants that are folded, and jaxq's own results.
    with jax.default_matmul_precision("highest"):
        model = Traced(fn, tree, args, options)
        graph = _translated(model, front := FrontEnd(runtime, model), runtime, options.calibration)
    with destination.draft() as draft:
        uses = runtime.write(graph, written := draft.with_name(file.name))
        uses |= {Use(leaf, "floats") for leaf in front.in_floats}
        sqnr_db = None
        if importlib.util.find_spec(runtime.engine):
            found = checks.run_file(runtime, written, graph, inputs)
            formats = {
                use.leaf: use.activations for use in uses if use.is_runtimes and use.activations
            }
            sqnr_db = (
                None
                if found is None
                else checks.agreement(found, model.results(inputs, formats), model.is_in_float32)
            )
        nbytes = sum(each.stat().st_size for each in draft.parent.iterdir())
        written.rename(draft)
        if (data := written.with_name(beside.path.name)).exists():
            beside.check()
            shutil.copymode(draft, data)  # onnx lets only its owner read it
            data.replace(beside.path)
    rows = (
        ExportedWeight(weight.path, str(weight.value.format), use.operator, use.activations)
        for use in sorted(uses, key=lambda use: (use.leaf, str(use)))
        for weight in [model.weights[use.leaf]]
    )
    return ExportedModel(file, nbytes, sqnr_db, tuple(rows))


def _options(
    fn: Any, tree: Any, activations: Rules | None, calibration: Calibration | None
) -> Options:
    """Those given, or those that `quantize_model` gave the model."""
    given = Options.checked(activations, calibration, None, None)
    own = options_of(tree) or options_of(getattr(fn, "__self__", fn))
    if own.cache:
        raise ValueError(
            "the model has cache= from quantize_model, and a file's cache is in floats; export "
            "quantize_model(model, cache='none')"
        )
    if own and given and own != given:
        raise ValueError(
            f"the model has {own.names} from quantize_model, and others are given here; leave "
            "these out, or export quantize_model(model, activations='none')"
        )
    return own or given


def _translated(
    model: Traced, front: FrontEnd, runtime: Runtime, calibration: Calibration | None
) -> Graph:
    def simplified(graph: Graph) -> Graph:
        return patterns.folded(patterns.fused(graph, runtime.fused), runtime.channels_last)

    graph = front.graph().throughout(simplified)
    if calibration is not None:
        data = graph.inputs, calibration._samples
        measure = functools.partial(checks.measured_ranges, runtime, *data)
        graph = integers.in_integers(graph, runtime.integer_results, measure)
    return runtime.in_own_operators(graph)
