"""`export_model`."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxq import _jax_internals as internals
from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints.destination import Destination
from jaxq._interpreter.survey import survey, trace_on_floats
from jaxq._interpreter.weight import Weight
from jaxq._models.activations import settings_for
from jaxq._models.quantize_model import options_of
from jaxq._models.with_qarrays import Options
from jaxq._qarray.qarray import is_cache, is_qarray
from jaxq._runtimes import checks, integers, patterns
from jaxq._runtimes import graph as g
from jaxq._runtimes.exported import ExportedModel, ExportedWeight
from jaxq._runtimes.front_end import FrontEnd
from jaxq._runtimes.graph import Graph
from jaxq._runtimes.products import check_activation_rule
from jaxq._runtimes.runtime import Runtime, Use
from jaxq._trees.paths import Leaf, check_parameters, flatten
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
        *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them. Their leaves are the file's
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
    options, inputs = _options(fn, tree, activations, calibration), jax.tree.leaves(args, is_qarray)
    if any(map(is_qarray, inputs)):
        raise ValueError(
            "an input is a QArray; put weights in the tree, and pass a cache in floats"
        )
    if suffix == ".tflite" and not g.is_static(*(n for x in inputs for n in np.shape(x))):
        raise ValueError("a .tflite file has fixed shapes; export one for each size, or use .onnx")

    graph, weights, in_floats, is_exact = _translated(runtime, fn, tree, args, options)
    with destination.draft() as draft:
        uses = runtime.write(graph, written := draft.with_name(file.name))
        sqnr_db = None
        if importlib.util.find_spec(runtime.engine):
            sqnr_db = _checked(runtime, written, graph, is_exact, fn, tree, args, options)
        nbytes = sum(each.stat().st_size for each in draft.parent.iterdir())
        written.rename(draft)
        for data in set(draft.parent.iterdir()) - {draft}:
            beside = dataclasses.replace(destination, path=file.with_name(data.name))
            dataclasses.replace(
                beside, is_own=lambda _: file.is_file() and runtime.is_own(file)
            ).check()
            data.replace(beside.path)
    return ExportedModel(file, nbytes, sqnr_db, _rows(weights, uses, in_floats))


def _options(
    fn: Any, tree: Any, activations: Rules | None, calibration: Calibration | None
) -> Options:
    """Those given, or those that `quantize_model` gave the model."""
    given = Options.checked(activations, calibration, None, None)
    own = options_of(tree) or options_of(getattr(fn, "__self__", fn))
    if own.cache or (own and given and own != given):
        raise ValueError(
            f"the model has {own.names} from quantize_model; export one without them, and pass any "
            "activations= here. A file's cache is in floats"
        )
    return own or given


def _translated(
    runtime: Runtime, fn: Any, tree: Any, args: Any, options: Options
) -> tuple[Graph, list[Leaf], set[int], bool]:
    """The graph, the QArrays, those that are stored as floats, and whether all is in float32."""
    leaves, structure = flatten(tree)
    check_parameters(leaves)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    weights = [leaf for leaf in leaves if is_qarray(leaf.value)]
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        raise TypeError("the tree has abstract arrays; export real weights, outside jax.jit")
    if caches := [leaf.path for leaf in weights if is_cache(leaf.value)]:
        raise ValueError(f"{caches[0]!r} is a cache; pass it in floats among the inputs")
    jaxpr, settings = trace_on_floats(fn, leaves, structure, arrays, *args), None
    if not jaxpr.out_avals:
        raise ValueError("the function returns no array, so the file would have no output")
    if options.activations is not None:
        numbers = iter(range(len(weights)))
        plain = [Weight.of(next(numbers), x) if is_qarray(x) else x for x in arrays.values()]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jaxpr.in_avals[len(plain) :]]
        findings = functools.partial(survey, jaxpr, [*plain, *types])
        unshared = [dataclasses.replace(leaf, shares=None) for leaf in weights]
        settings = settings_for(unshared, options.activations, options.calibration, findings)
        for rule in {setting.rule for setting in settings if setting.rule}:
            check_activation_rule(rule, options.calibration is not None)

    front = FrontEnd(runtime, [x.path for x in weights], settings, options.calibration is not None)
    numbers = iter(range(len(weights)))
    fixed = [front.entered(next(numbers), x) if is_qarray(x) else x for x in arrays.values()]
    graph = front.graph(jaxpr, fixed).throughout(
        lambda graph: patterns.folded(patterns.fused(graph, runtime.fused), runtime.channels_last)
    )

    def finished(graph: Graph) -> Graph:
        def step(node: g.Node, _: g.Node) -> g.Node | None:
            return rewrite(node) if (rewrite := runtime.rewrites.get(node.op)) else None

        return graph.throughout(lambda body: body.rewritten(step))

    if options.calibration is not None:
        data = graph.inputs, options.calibration._samples
        measure = functools.partial(checks.measured_ranges, runtime, finished, *data)
        graph = integers.in_integers(graph, runtime.integer_results, measure)
    is_exact = options.activations is None and not _has_16_bit_floats(jaxpr)
    return finished(graph), weights, front.in_floats, is_exact


def _has_16_bit_floats(closed: Any) -> bool:
    jaxpr = internals.open_jaxpr(closed)[0]
    values = *jaxpr.invars, *(y for eqn in jaxpr.eqns for y in eqn.outvars)
    bodies = (body for eqn in jaxpr.eqns for _, body in internals.bodies_of(eqn))
    is_narrow = (str(getattr(x.aval, "dtype", "")).endswith("float16") for x in values)
    return any(is_narrow) or any(map(_has_16_bit_floats, bodies))


def _checked(
    runtime: Runtime,
    path: pathlib.Path,
    graph: Graph,
    is_exact: bool,
    fn: Any,
    tree: Any,
    args: Any,
    options: Options,
) -> float | None:
    """With abstract arguments, the file is only loaded."""
    inputs = jax.tree.leaves(args)
    try:
        run = runtime.load(path)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in inputs):
            return None
        found = run([np.array(x, like.dtype) for x, like in zip(inputs, graph.inputs, strict=True)])
    except Exception as error:  # each engine has exceptions of its own
        raise ValueError(
            f"{runtime.name} cannot run the model, so nothing was written: {error}"
        ) from error
    leaves, structure = flatten(tree)

    def served(arrays: dict[int, Any], args: Any) -> list[jax.Array]:
        tree = structure.unflatten(arrays.get(i, leaf.value) for i, leaf in enumerate(leaves))
        result = options.run(lambda tree: fn(tree, *args), (tree,), {}, lambda _: None)
        return [y for y in jax.tree.leaves(result) if isinstance(y, jax.Array)]

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(served)({i: x.value for i, x in enumerate(leaves) if x.is_array}, args)
    return checks.agreement(found, expected, is_exact)


def _rows(
    weights: Sequence[Leaf], uses: set[Use], in_floats: set[int]
) -> tuple[ExportedWeight, ...]:
    ordered = sorted(
        uses | {(i, "floats", None) for i in in_floats}, key=lambda use: (use[0], str(use))
    )
    return tuple(
        ExportedWeight(weights[i].path, str(weights[i].value.format), *rest) for i, *rest in ordered
    )
