"""What the front end needs to know of a runtime, and what its writer provides."""

import pathlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxq._runtimes.graph import Graph, Node
from jaxq._runtimes.matrices import Matrix

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
PRODUCER = "jaxq"


class Use(NamedTuple):
    """Of a weight in a file. `is_runtimes` says that the operator itself rounds the activations."""

    leaf: int
    operator: str
    activations: str | None = None
    is_runtimes: bool = False


def uses_of(matrix: Matrix, operator: str, product: Node | None = None) -> set[Use]:
    options = product.options if product else {}
    activations = options.get("rounds") or options.get("given")
    return {Use(leaf, operator, activations, "rounds" in options) for leaf in matrix.paths}


class Runtime(NamedTuple):
    """One for each kind of file.

    Attributes:
        name: For messages.
        engine: The package that runs the file.
        channels_last: The layout of its convolutions and pools.
        fused: Which of the operators in `patterns.py` it has.
        integer_results: The products that give bytes when they are given bytes.
        rewrites: For an operator that it lacks, the same in others, or None to keep it.
        dynamic_formats: What its operator for a Linear or Conv can round activations to by itself.
            The first is at least as fine as int8 with a scale for each token.
        write: Writes the file, and any others beside it.
        load: Opens the file with the engine's default options.
        is_own: Whether jaxq wrote a file.
    """

    name: str
    engine: str
    channels_last: bool
    fused: Collection[str]
    integer_results: Collection[str]
    rewrites: Mapping[str, Callable[[Node], Node | None]]
    dynamic_formats: Callable[[Node, Matrix], Sequence[str]]
    write: Callable[[Graph, pathlib.Path], set[Use]]
    load: Callable[[pathlib.Path], Run]
    is_own: Callable[[pathlib.Path], bool]

    def in_own_operators(self, graph: Graph) -> Graph:
        def step(node: Node, _: Node) -> Node | None:
            return self.rewrites[node.op](node) if node.op in self.rewrites else None

        return graph.throughout(lambda body: body.rewritten(step))
