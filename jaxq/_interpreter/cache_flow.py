"""What a jaxpr shows about caches: which writes are stored, and which are attention's."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format
from jaxq._interpreter.primitives import REARRANGEMENTS, Rearrangement
from jaxq._interpreter.sites import PRODUCTS
from jaxq._interpreter.walk import Position, walk
from jaxq._jax_internals import AnyJaxpr, Equation, operand_of, result_of
from jaxq._ops.quantize import cache_layout
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import WIDE_FLOATS

# The axes along which a traced value is known to be constant, as a broadcast mask is.
Uniform = frozenset[int]

UPDATES = ("dynamic_update_slice", "scatter")
_JOINS = ("select_n", "concatenate", "pad")
_ELEMENTWISE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("add", "sub", "mul", "rem", "min", "max"),
}

# What `quantize_cache` leaves in a function that will be replayed: the identity on an array that is
# to get this `layout`. Any other operands are the factors of its mean.
cache_p = core.Primitive("quantize_cache")
cache_p.def_abstract_eval(lambda x, *factors, layout: x)


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, layout: Layout) -> tuple[Any, int]:
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return cache_p.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), layout=layout), 0


batching.primitive_batchers[cache_p] = _batch


class Write(NamedTuple):
    """An equation that writes into a cache or carries it, if it is given one.

    Attributes:
        uniform: For each operand.
        is_kept: Whether its result is returned or carried by a loop, after only moves and writes.
        new_cache: If `cache=` found it: which operand to turn into a cache, and with what layout.
    """

    uniform: tuple[Uniform, ...]
    is_kept: bool = True
    new_cache: tuple[int, Layout] | None = None


class _Source(enum.IntEnum):
    COMPUTED = enum.auto()
    CONSTANT = enum.auto()
    STORED = enum.auto()  # an argument, or a loop's state


class _Known(NamedTuple):
    """What is known of a value.

    Attributes:
        uniform: See `Uniform`.
        source: What it comes from by moves and writes.
        holds: A name for each array of floats and each write that it so comes from.
        scores: What the operands held, of the products that it follows from with none in between.
        is_exp: Whether there was an exponential since then, as in a softmax.
        counts_along: For an iota, its axis.
        one_hot_along: An axis along which at most one entry is 1, and the others are 0.
    """

    uniform: Uniform = frozenset()
    source: _Source = _Source.COMPUTED
    holds: frozenset[Any] = frozenset()
    scores: frozenset[frozenset[Any]] = frozenset()
    is_exp: bool = False
    counts_along: int | None = None
    one_hot_along: int | None = None


class _Candidate(NamedTuple):
    """A write that is a cache's if attention reads what it `holds`."""

    eqn: Equation
    operand: int
    axis: int
    holds: frozenset[Any]


class CacheFlow:
    """With a `format`, it looks for keys and values: buffers that are written in part, and
    multiplied on the two sides of one softmax.

    Attributes:
        writes: By position.
        made: The positions at which floats become a cache.
        written: The indices of the results that hold a write.
        attentions: What the operands before and after each softmax hold.
    """

    def __init__(self, jaxpr: AnyJaxpr, format: Format | None) -> None:
        self.writes: dict[Position, Write] = {}
        self.attentions: list[tuple[frozenset[Any], frozenset[Any]]] = []
        self._candidates: dict[Position, _Candidate] = {}
        self._marked: set[Position] = set()
        self._kept: set[Any] = set()
        inputs = range(len(internals.open_jaxpr(jaxpr)[0].invars))
        results = self._walk(jaxpr, (), [_stored(i) for i in inputs])
        self._kept.update(*(y.holds for y in results))
        self.written = tuple(i for i, y in enumerate(results) if y.holds & self._candidates.keys())
        for position, write in self.writes.items():
            self.writes[position] = write._replace(is_kept=position in self._kept)
        found = self._find() if format else {}
        for position, (eqn, operand, axis, _) in found.items():
            x = operand_of(eqn, operand)
            layout = cache_layout(x.shape, x.dtype, format, axis)
            self.writes[position] = self.writes[position]._replace(new_cache=(operand, layout))
        self.made = frozenset({*self._marked, *found})

    def _find(self) -> dict[Position, _Candidate]:
        stored = {
            position: each
            for position, each in self._candidates.items()
            if each.eqn.primitive.name in UPDATES or position in self._kept
        }
        # RoPE also builds keys in parts, but along their features, and before they are stored.
        in_rows = frozenset[Any]().union(*(c.holds for c in stored.values() if c.axis == -1))
        stored = {p: c for p, c in stored.items() if c.axis == -1 or p not in in_rows}
        found: dict[Position, _Candidate] = {}
        for sides in self.attentions:
            keys, values = ({p: c for p, c in stored.items() if c.holds & x} for x in sides)
            found |= keys | values if keys and values else {}
        return found

    def _walk(self, jaxpr: AnyJaxpr, position: Position, args: Sequence[_Known]) -> list[_Known]:
        def step(index: int, eqn: Equation, operands: list[_Known]) -> list[_Known]:
            operands = list(map(_with_shape, operands, eqn.invars))
            run = self._call if internals.bodies_of(eqn) else self._equation
            return run(eqn, (*position, index), operands)

        return walk(jaxpr, list(args), step, lambda atom, _: _stored((position, id(atom))))

    def _call(self, eqn: Equation, position: Position, operands: list[_Known]) -> list[_Known]:
        name, carried, args = eqn.primitive.name, internals.carried(eqn), list(operands)
        if name in ("scan", "while"):
            self.writes[position] = Write(tuple(x.uniform for x in operands))
            for i in range(carried.start, len(args)):
                source = _Source.STORED if i in carried else args[i].source
                args[i] = _Known(source=source, holds=args[i].holds | {(position, i)})
        each = [self._walk(body, position + at, args) for at, body in internals.bodies_of(eqn)]
        if name in internals.INLINABLE:
            return each[0]
        results = [_joined(ys) for ys in zip(*each, strict=True)]
        self._kept.update(*(y.holds for y in results[: len(carried)]))
        return results

    def _equation(self, eqn: Equation, position: Position, operands: list[_Known]) -> list[_Known]:
        name = eqn.primitive.name
        if name in ("device_put", "optimization_barrier"):
            return operands
        if name == "iota":
            axis, y = eqn.params["dimension"], result_of(eqn)
            counts = jnp.issubdtype(y.dtype, jnp.integer) and y.dtype.itemsize >= 4
            return [_Known(Uniform(range(y.ndim)) - {axis}, counts_along=axis if counts else None)]
        if name in PRODUCTS:
            return [self._product(eqn, position, operands)]
        if eqn.primitive is cache_p:
            self._marked.add(position)
            self.writes[position] = Write((operands[0].uniform,))
            return [operands[0]._replace(source=_Source.STORED)]
        is_write = name.startswith((*UPDATES, *_JOINS))
        if is_write and result_of(eqn).dtype.name in WIDE_FLOATS:
            return [self._write(eqn, position, operands)]
        if (row := REARRANGEMENTS.get(name)) and eqn.outvars:
            return [_moved(eqn, row, operands)] * len(eqn.outvars)
        y = _joined(operands)
        y = _Known(holds=frozenset({position}), scores=y.scores, is_exp=y.is_exp or name in _EXPS)
        return [_elementwise(eqn, operands, y) if name in _ELEMENTWISE else y] * len(eqn.outvars)

    def _product(self, eqn: Equation, position: Position, operands: list[_Known]) -> _Known:
        for side in (0, 1):
            x, other = operands[side], operands[1 - side]
            is_dot = eqn.primitive.name == "dot_general"
            if is_dot and tuple(eqn.params["dimension_numbers"][0][side]) == (x.one_hot_along,):
                self.writes[position] = Write(())
                return _Known(source=other.source, holds=other.holds | {position})
            self.attentions += [(keys, other.holds) for keys in x.scores if x.is_exp]
        scores = frozenset({operands[0].holds | operands[1].holds})
        return _Known(holds=frozenset({position}), scores=scores)

    def _write(self, eqn: Equation, position: Position, operands: list[_Known]) -> _Known:
        name, shape = eqn.primitive.name, result_of(eqn).shape
        self.writes[position] = Write(tuple(x.uniform for x in operands))
        floats = [i for i, x in enumerate(eqn.invars) if x.aval.dtype == result_of(eqn).dtype]  # type: ignore[attr-defined]
        target, y = floats[0], _joined([operands[i] for i in floats])
        if name in ("select_n", "concatenate"):
            target = max(floats, key=lambda i: (operands[i].source, -len(operands[i].uniform)))
        source = operands[target].source
        y = y._replace(source=source, holds=y.holds | {position})
        whole = [a for a in _whole_axes(eqn, operands) if shape[a] != 1]
        takes_rows = len(shape) - 1 in whole
        is_buffer = (takes_rows and (source is not _Source.COMPUTED or name == "pad")) or (
            name in UPDATES and source is _Source.STORED
        )
        if is_buffer and whole and len(shape) > 1:
            self._candidates[position] = _Candidate(eqn, target, max(whole) - len(shape), y.holds)
        return _elementwise(eqn, operands, y) if name in _ELEMENTWISE else y


_EXPS = ("exp", "exp2")


def window_axes(eqn: Equation) -> dict[int, int] | None:
    """For an update, the axis of the new entries that runs along each axis of the array."""
    if eqn.primitive.name not in UPDATES:
        return None
    axes, numbers = range(result_of(eqn).ndim), eqn.params.get("dimension_numbers")
    if numbers is None:
        return dict(zip(axes, axes, strict=True))
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return dict(zip((a for a in axes if a not in dropped), numbers.update_window_dims, strict=True))


def _whole_axes(eqn: Equation, operands: list[_Known]) -> Iterable[int]:
    """Those along which a write takes all entries or none."""
    name, shape = eqn.primitive.name, result_of(eqn).shape
    if (places := window_axes(eqn)) is not None:
        new = operand_of(eqn, 2 if name == "scatter" else 1)
        return (a for a, to in places.items() if new.shape[to] == shape[a])
    if name == "select_n":
        return operands[0].uniform if operand_of(eqn).ndim else range(len(shape))
    if name == "concatenate":
        return (a for a in range(len(shape)) if a != eqn.params["dimension"])
    return (a for a, widths in enumerate(eqn.params.get("padding_config", ())) if not any(widths))


def _stored(name: Any) -> _Known:
    return _Known(source=_Source.STORED, holds=frozenset({name}))


def _with_shape(x: _Known, atom: Any) -> _Known:
    shape = getattr(atom.aval, "shape", ())
    uniform = x.uniform | {a for a, n in enumerate(shape) if n == 1}
    if len(uniform) == len(shape) and not (shape and x.holds):  # one zero may fill unrelated arrays
        return x._replace(uniform=uniform, source=_Source.CONSTANT, holds=frozenset())
    return x._replace(uniform=uniform)


def _joined(values: Sequence[_Known]) -> _Known:
    return _Known(
        source=max((x.source for x in values), default=_Source.COMPUTED),
        holds=frozenset().union(*(x.holds for x in values)),
        scores=frozenset().union(*(x.scores for x in values)),
        is_exp=any(x.is_exp for x in values),
    )


def _moved(eqn: Equation, row: Rearrangement, operands: list[_Known]) -> _Known:
    x = operands[0]
    if row.axes is None:  # a cast may round an iota
        return x._replace(counts_along=None) if "new_dtype" in eqn.params else x
    if row.join_axis or eqn.primitive.name == "gather":
        return _joined(operands if row.join_axis else [x])
    axis_map, old, new = row.axes(eqn), operand_of(eqn).shape, result_of(eqn).shape

    def place(axis: int | None) -> int | None:
        sole = (a for a, sources in enumerate(axis_map) if [*sources] == [axis])
        return None if axis is None else next((a for a in sole if new[a] == old[axis]), None)

    return x._replace(
        uniform=Uniform(a for a, sources in enumerate(axis_map) if x.uniform.issuperset(sources)),
        counts_along=place(x.counts_along),
        one_hot_along=place(x.one_hot_along),
    )


def _elementwise(eqn: Equation, operands: list[_Known], y: _Known) -> _Known:
    varied = [set(range(operand_of(eqn, i).ndim)) - x.uniform for i, x in enumerate(operands)]
    y = y._replace(uniform=Uniform(range(result_of(eqn).ndim)).difference(*varied))
    for side in (0, 1) if eqn.primitive.name == "eq" else ():
        if (axis := operands[side].counts_along) is not None and axis not in varied[1 - side]:
            return y._replace(one_hot_along=axis if result_of(eqn).shape[axis] != 1 else None)
    return y
