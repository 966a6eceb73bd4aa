"""Takes the float and the quantized model through a jaxpr together, stopping at each product.

`replay` traces a whole model at once. This unrolls the scans over layers instead, so that each
weight can be quantized before the next one's inputs are computed.
"""

import dataclasses
import functools
import typing
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxq import _jax_internals as internals
from jaxq._interpreter import primitives
from jaxq._interpreter.equations import Scope, evaluate, sites_of
from jaxq._interpreter.replay import interpret, replay
from jaxq._interpreter.sites import Handler, Multiply, Site, padding_p
from jaxq._interpreter.walk import results_list, walk
from jaxq._interpreter.weight import Weight, is_weight
from jaxq._jax_internals import INLINABLE, AnyJaxpr, Equation
from jaxq._kernels.operations import Conv, Dot
from jaxq._qarray.qarray import QArray, float_type


@dataclasses.dataclass(eq=False)
class Stream:
    """A value that depends on the batch.

    Attributes:
        arrays: For the float model and then the quantized one, an array for each batch. None until
            it is computed.
        source: The product that it is the result of, but for reshapes, casts and added constants.
        padding: For a product's activations, the stream of its site's `padding`.
    """

    arrays: tuple[list[jax.Array], list[jax.Array]] | None = None
    source: Any = None
    slot: int = -1
    padding: "Stream | None" = None


@dataclasses.dataclass(eq=False)
class Pair:
    """A value that depends on no batch, but differs between the two models.

    The quantized one is a `Weight` if its products are to be computed as they will be served.
    """

    exact: Any
    quantized: Any = None


class Constant(NamedTuple):
    """A scalar that is compiled in."""

    value: Any
    dtype: Any


@dataclasses.dataclass(frozen=True)
class _Operation:
    """Operands are slots, constants, or the negated place of an input, less one."""

    key: Hashable
    run: Callable[..., Sequence[jax.Array]] = dataclasses.field(compare=False)
    operands: tuple[int | Constant, ...]
    results: tuple[int, ...]


class Streams:
    """Activations of both models on every batch, computed only when they are asked for.

    The operations since the last request are compiled together, so nothing between two products is
    stored for all the batches, and equal layers share one compilation.
    """

    def __init__(self, batches: int) -> None:
        self._batches = batches
        self._compiled = functools.cache(lambda *plan: jax.jit(functools.partial(_run, *plan)))
        self._reset()

    def _reset(self) -> None:
        self._operations: list[_Operation] = []
        self._inputs: list[Any] = []
        # One that nothing else refers to any more need not be stored.
        self._waiting: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._slots = 0

    def add(
        self, key: Hashable, run: Callable[..., Any], operands: Sequence[Any], count: int
    ) -> list[Stream]:
        """The `count` results of `run(*operands)`. Functions with an equal `key` do the same."""
        results = [Stream(slot=self._slots + i) for i in range(count)]
        self._slots += count
        self._waiting.update({y.slot: y for y in results})
        places, slots = tuple(map(self._place, operands)), tuple(y.slot for y in results)
        self._operations.append(_Operation(key, run, places, slots))
        return results

    def _place(self, x: Any) -> int | Constant:
        if isinstance(x, Constant):
            return x
        if isinstance(x, Stream) and x.arrays is None:
            return x.slot
        self._inputs.append(x)
        return -len(self._inputs)

    def compute(self) -> None:
        """Every stream that is still referred to."""
        waiting = dict(sorted(self._waiting.items()))
        run, inputs = self._program(waiting)
        self._reset()
        sides = [self._on_batches(run, inputs, side, range(self._batches)) for side in (0, 1)]
        exact, quantized = map(list, sides)
        for i, stream in enumerate(waiting.values()):
            stream.arrays = [ys[i] for ys in exact], [ys[i] for ys in quantized]

    def exact(self, values: Sequence[Any], batches: Iterable[int]) -> Iterator[list[Any]]:
        """The float model's values for one batch at a time, since results can be large."""
        copies = self.add("copy", lambda *x: x, values, len(values))
        return self._on_batches(*self._program([y.slot for y in copies]), 0, batches)

    def _program(self, slots: Collection[int]) -> tuple[Any, list[Any]]:
        needed: set[int | Constant] = {*slots}
        operations = []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(operation.results):
                operations.append(operation)
                needed.update(operation.operands)
        inputs = [x if ~i in needed else None for i, x in enumerate(self._inputs)]
        return self._compiled(tuple(reversed(operations)), tuple(slots)), inputs

    def _on_batches(
        self, run: Any, inputs: list[Any], side: int, batches: Iterable[int]
    ) -> Iterator[Any]:
        def each(x: Any) -> list[Any]:
            if isinstance(x, Stream) and x.arrays:
                return x.arrays[side]
            x = (x.exact, x.quantized)[side] if isinstance(x, Pair) else x
            return [jax.tree.map(jnp.asarray, x)] * self._batches

        by_input = list(map(each, inputs)) if self._batches else []
        for batch in batches:
            yield jax.block_until_ready(run([arrays[batch] for arrays in by_input]))


def _run(operations: Sequence[_Operation], outputs: Sequence[int], inputs: list[Any]) -> list[Any]:
    values = {~i: x for i, x in enumerate(inputs)}
    for operation in operations:
        operands = [
            jnp.array(x.value, x.dtype) if isinstance(x, Constant) else values[x]
            for x in operation.operands
        ]
        values.update(zip(operation.results, operation.run(*operands), strict=True))
    return [values[slot] for slot in outputs]


class Visitor(typing.Protocol):
    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        """What to multiply. `x` is computed, and the pair need not be complete until `settle`."""

    def residual(self, weights: Pair, stream: Stream) -> None:
        """The result of the product with these weights is added to a computed stream."""

    def settle(self) -> None:
        """Called before any product is computed."""

    def escaped(self, w: Weight) -> None:
        """It may be in a product that cannot be stopped at."""


class Lockstep:
    """`serving` computes the quantized model's products with weights that are settled."""

    def __init__(self, visitor: Visitor, batches: int, serving: Handler | None = None) -> None:
        self._visitor, self._streams = visitor, Streams(batches)
        self._serving = serving or Multiply()
        self._moves: dict[Hashable, Any] = {}

    def run(
        self, jaxpr: AnyJaxpr, args: list[Any], shown: Sequence[int] = ()
    ) -> Iterator[list[Any]]:
        """Each argument is a `Weight`, a `Stream`, a `Pair` or an array. It empties the list.

        Returns the float model's results for each of the batches that are `shown`.
        """
        results = self._walk(jaxpr, args)
        self._visitor.settle()
        if not shown:
            return iter(())
        return self._streams.exact([y.floats() if is_weight(y) else y for y in results], shown)

    def _walk(self, closed: AnyJaxpr, args: list[Any]) -> list[Any]:
        jaxpr = internals.open_jaxpr(closed)[0]
        used = {id(x) for x in (*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars))}

        def step(_: int, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
            return self._equation(eqn, operands, [id(y) in used for y in eqn.outvars])

        return walk(closed, args, step)

    def _equation(self, eqn: Equation, operands: list[Any], wanted: list[bool]) -> Sequence[Any]:
        if not any(map(is_weight, operands)):
            return self._plain(eqn, operands)
        if eqn.primitive.name in INLINABLE:
            return self._walk(internals.body_of(eqn), operands)
        is_scan = eqn.primitive.name == "scan" and eqn.params["length"]
        if is_scan and any(map(is_weight, operands[sum(internals.scan_counts(eqn)) :])):
            return self._unrolled(eqn, operands, wanted)
        sites = sites_of(eqn, operands)
        for site in sites:
            is_plain = isinstance(site.op, Dot) or (
                isinstance(site.op, Conv) and site.op.groups == 1
            )
            if isinstance(operands[1 - site.side], Stream) and is_plain:
                return self._product(site, operands)
        is_shared = not any(isinstance(x, Stream | Pair) for x in operands)
        if is_shared and primitives.rearrangement_of(eqn):
            return self._rearranged(eqn, operands)
        if sites or any(True for _ in core.jaxprs_in_params(eqn.params)):
            for w in filter(is_weight, operands):
                self._visitor.escaped(w)
        return self._plain(eqn, [on_host(x.floats()) if is_weight(x) else x for x in operands])

    def _product(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        side = site.side
        if operands[1 - side].arrays is None:
            self._visitor.settle()
            self._streams.compute()
        x, weights = self._visitor.product(site, operands[1 - side], operands[side])
        (y,) = self._plain(site.eqn, [x, weights] if side else [weights, x])
        y.source = weights if side and isinstance(site.op, Dot) else None
        return [y]

    def _rearranged(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        """Compiled, so that the labels are never as large as the weight."""
        # Moves that differ only in which parameters they take share their code.
        leaves = [*dict.fromkeys(leaf for w in filter(is_weight, operands) for leaf in w.leaves)]
        operands = [_renumbered(x, leaves.index) for x in jax.tree.map(on_host, operands)]
        types = (str(x.aval) for x in (*eqn.invars, *eqn.outvars))
        move = jax.jit(functools.partial(evaluate, eqn, Scope(Multiply())))
        with internals.context_of(eqn):
            result = self._moves.setdefault((_key_of(eqn), *types), move)(*operands)
        return [_renumbered(y, leaves.__getitem__) for y in results_list(eqn, result)]

    def _plain(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        has_stream = any(isinstance(x, Stream) for x in operands)

        def run(*operands: Any) -> Sequence[Any]:
            with internals.context_of(eqn):
                if any(map(is_weight, operands)):
                    result = interpret(eqn, Scope(self._serving), operands)
                else:
                    result = internals.bind(eqn, operands)
            return [
                y.floats() if is_weight(y) and has_stream else y for y in results_list(eqn, result)
            ]

        if has_stream:
            operands = list(map(_compiled_in, eqn.invars, operands))
        results = self._applied(_key_of(eqn), run, operands, len(eqn.outvars))
        self._follow_result(eqn, operands, results)
        if eqn.primitive is padding_p:
            results[0].padding = operands[1]
        return results

    def _applied(self, key: Any, run: Any, operands: Sequence[Any], count: int) -> Sequence[Any]:
        if any(isinstance(x, Stream) for x in operands):
            return self._streams.add(key, run, operands, count)
        exact = run(*(x.exact if isinstance(x, Pair) else x for x in operands))
        if not any(isinstance(x, Pair) for x in operands):
            return exact
        quantized = run(*(x.quantized if isinstance(x, Pair) else x for x in operands))
        return list(map(Pair, exact, quantized))

    def _follow_result(self, eqn: Equation, operands: list[Any], results: Sequence[Any]) -> None:
        """From a product, through its bias, to the residual stream."""
        name, streams = eqn.primitive.name, [x for x in operands if isinstance(x, Stream)]
        keeps_order = name in ("add", "convert_element_type", "reshape", "sharding_constraint")
        if not streams or not keeps_order or eqn.params.get("dimensions"):
            return
        sizes = {
            internals.operand_of(eqn, i).size
            for i, x in enumerate(operands)
            if isinstance(x, Stream)
        }
        if sizes != {internals.result_of(eqn).size}:
            return
        if len(streams) == 1:
            results[0].source = streams[0].source
        for y, other in (streams, streams[::-1]) if len(streams) == 2 else ():
            if y.source and y.arrays is None and other.arrays:
                self._visitor.residual(y.source, other)

    def _unrolled(self, eqn: Equation, operands: list[Any], wanted: list[bool]) -> list[Any]:
        const_count, count = internals.scan_counts(eqn)
        consts, carry = operands[:const_count], operands[const_count : const_count + count]
        xs, length = operands[const_count + count :], eqn.params["length"]
        operands.clear()
        body = internals.open_jaxpr(internals.body_of(eqn))[0]
        inputs = {id(var): x for var, x in zip(body.invars[const_count + count :], xs, strict=True)}
        # NNX returns a layer's parameters, which must not be copied.
        results = {i: inputs.get(id(body.outvars[i])) for i in range(count, len(wanted))}
        ys: dict[int, list[Any]] = {i: [] for i, x in results.items() if x is None and wanted[i]}
        order = -1 if eqn.params["reverse"] else 1
        for index in range(length)[::order]:
            carry = [*consts, *carry, *(self._layer(x, index) for x in xs)]
            carry = self._walk(internals.body_of(eqn), carry)
            for i, layers in ys.items():
                layers.append(carry[i].floats() if is_weight(carry[i]) else carry[i])
            del carry[count:]
        for i, layers in ys.items():
            (results[i],) = self._applied("stack", _stacked, layers[::order], 1)
        return [*carry, *results.values()]

    def _layer(self, x: Any, index: int) -> Any:
        if not is_weight(x):
            return self._applied("layer", _indexed, [x, np.int32(index)], 1)[0]
        labels = {name: y[min(index, len(y) - 1)] for name, y in x.labels.items()}
        return x.moved(_indexed(x.value, index)[0], labels, [[a] for a in range(1, x.value.ndim)])


def on_host(x: Any) -> Any:
    """Reads an array that is still in its file."""
    return np.asarray(x) if hasattr(x, "__array__") and not isinstance(x, jax.Array | QArray) else x


def host_part(x: Any, index: Any) -> np.ndarray | None:
    """`x[index]` of an array on the host. Of one in a file, only that is read."""
    if hasattr(type(x), "part"):
        return x.part(index)
    return x[index] if isinstance(x := on_host(x), np.ndarray) else None


def _key_of(eqn: Equation) -> Hashable:
    return eqn.primitive, *eqn.params.items()


def _renumbered(x: Any, number: Callable[[int], int]) -> Any:
    if not is_weight(x):
        return x
    return dataclasses.replace(x, origins=tuple(o._replace(leaf=number(o.leaf)) for o in x.origins))


def _compiled_in(atom: Any, x: Any) -> Any:
    is_scalar = isinstance(atom, core.Literal) and not np.ndim(x)
    return Constant(np.asarray(x).item(), atom.aval.dtype) if is_scalar else x


def _indexed(x: Any, index: Any) -> list[Any]:
    """A stack on the host stays there."""
    if (layer := host_part(x, index)) is not None:
        return [layer]
    if is_weight(x):
        jaxpr = jax.make_jaxpr(lambda x: _indexed(x, index))(float_type(x.value))
        return replay(jaxpr, [x], Multiply())
    return [lax.dynamic_index_in_dim(x, index, keepdims=False)]


def _stacked(*layers: Any) -> list[Any]:
    return [jnp.stack([y.floats() if is_weight(y) else y for y in layers])]
