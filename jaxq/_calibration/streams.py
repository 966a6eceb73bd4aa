"""Activations of the float and the quantized model on every batch, computed only when asked for.

The operations since the last request are compiled together, so nothing between two products is
stored for all the batches, and equal layers share one compilation.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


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
