"""Finds how a model uses each weight, by replaying it on shapes alone."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq import _jax_internals as internals
from jaxq._interpreter.facts import Facts, StandIns, stand_ins
from jaxq._interpreter.flow import Flow
from jaxq._interpreter.replay import Observer, replay
from jaxq._interpreter.sites import Event, FloatOp, Phase, Site
from jaxq._interpreter.weight import Origin, Weight, holds_cache, is_weight
from jaxq._jax_internals import AnyJaxpr, Equation
from jaxq._kernels.operations import Conv
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import float_type, transforms_of
from jaxq._qarray.transforms import Transform
from jaxq._trees.paths import Leaf, Structure, check_parameters


class Use(NamedTuple):
    """A parameter at one product, in its own axes.

    Attributes:
        site: The product.
        contracted: The axes that are summed over.
        stack: The axes that tell whole matrices apart, as layers or experts do.
        apart: `stack`, and any other axes along which the inputs differ.
        groups: For a grouped convolution, the axis of its outputs and how many groups that has.
        transform: One of the weight's that mixes runs of the inputs, on their axes.
        joined: The parameters that the weight is made of.
    """

    site: Site
    contracted: Shape
    stack: Shape
    apart: Shape
    groups: tuple[int, int] | None = None
    transform: Transform | None = None
    joined: tuple[int, ...] = ()

    @property
    def has_kernel(self) -> bool:
        return not isinstance(self.site.op, FloatOp)


@dataclasses.dataclass
class Findings:
    """What became of one parameter.

    Attributes:
        products: Those of the forward pass, in order.
        recomputed: Those that `jax.checkpoint` runs again.
        lookup_axes: If its rows are looked up, the axis along each.
        consumed_by: The primitives that took it as a QArray.
        fallbacks: The primitives for which it was dequantized.
        lost_at: The primitives past which it could not be followed.
        inputs: Equal for products that read the same activations, as query, key and value do.
        routes: Whether its results choose among other products, as a mixture's router's do.
    """

    products: list[Use] = dataclasses.field(default_factory=list)
    recomputed: list[Site] = dataclasses.field(default_factory=list)
    lookup_axes: Shape | None = None
    consumed_by: set[str] = dataclasses.field(default_factory=set)
    fallbacks: set[str] = dataclasses.field(default_factory=set)
    lost_at: set[str] = dataclasses.field(default_factory=set)
    inputs: set[tuple[Any, str]] = dataclasses.field(default_factory=set)
    routes: bool = False

    @property
    def meets_one_hot(self) -> bool:
        """Whether it is multiplied by one-hot rows, which is a lookup."""
        return any(primitive == "eq" for _, primitive in self.inputs)

    def dot_numbers(self) -> dict[tuple[int, ...], int]:
        """Numbers its products. A recomputed one gets its original's number, if that is clear."""
        sites = {u.site.position: u.site for u in self.products if u.has_kernel}
        numbers = {position: number for number, position in enumerate(sites)}
        for again in self.recomputed:
            source = internals.call_stack_of(again.eqn)
            originals = [
                p for p, site in sites.items() if internals.call_stack_of(site.eqn) == source
            ]
            if len(originals) == 1:
                numbers[again.position] = numbers[originals[0]]
        return numbers


class _Surveyor(Observer):
    def __init__(self) -> None:
        self.findings: dict[int, Findings] = collections.defaultdict(Findings)

    def observe(self, site: Site, x: Any, w: Weight) -> None:
        free = [a for a in range(w.value.ndim) if a not in site.contracted + site.batch]
        for origin in () if holds_cache(w) else w.origins:
            found, contracted = self.findings[origin.leaf], origin.sources(site.contracted)
            if w.is_lookup:  # its rows were a weight after all
                found.lookup_axes = None
            if w.is_packed:
                found.consumed_by.add(site.eqn.primitive.name)
            if site.phase is Phase.RECOMPUTED:
                found.recomputed.append(site)
            elif site.phase is not Phase.BACKWARD and contracted:
                # An axis that was gathered, or cut to one entry, has chosen among matrices.
                channels = set(origin.sources(free)) - set(contracted)
                whole = set(origin.sources([a for a in free if w.value.shape[a] != 1]))
                channels = (channels & whole) - set(origin.gathered) or channels
                others = set(range(len(origin.shape))) - channels - set(contracted)
                stack = tuple(a for a in sorted(others) if origin.shape[a] > 1)
                groups = _groups(site, origin)
                # `vmap` makes groups of a stack of kernels, each with inputs of its own.
                mapped = groups[:1] if groups and len(origin.sources(free)) > 1 else ()
                apart = tuple(sorted({*stack, *origin.sources(site.batch), *mapped}))
                found.products.append(
                    Use(site, contracted, stack, apart, groups, _on_inputs(site, x, w), w.leaves)
                )

    def note(self, event: Event, w: Weight, eqn: Equation) -> None:
        for origin in w.origins:
            found, name = self.findings[origin.leaf], eqn.primitive.name
            if event == "lookup":
                found.lookup_axes = tuple(a for a in (0, 1) if a not in origin.gathered)
                found.consumed_by |= {name} if w.is_packed else set()
            elif event != "placed" and not w.is_lookup:
                (found.fallbacks if event == "dequantized" else found.lost_at).add(name)


def _on_inputs(site: Site, x: Any, w: Weight) -> Transform | None:
    for transform in () if isinstance(site.op, FloatOp) else transforms_of(w.value):
        if transform.run:
            return transform.on_inputs(site.op, x.shape, w.value.ndim)
    return None


def _groups(site: Site, origin: Origin) -> tuple[int, int] | None:
    """Where no one axis of the parameter holds them, the groups share their statistics."""
    if not isinstance(site.op, Conv) or (count := site.op.groups) == 1:
        return None
    axes = origin.sources([site.op.numbers.rhs_spec[0]])
    return (axes[0], count) if axes and origin.shape[axes[0]] % count == 0 else None


def survey(jaxpr: AnyJaxpr, args: Sequence[Any], facts: Facts | None = None) -> dict[int, Findings]:
    """By the `leaf` of each `Weight` among the arguments. Nothing is computed."""
    surveyor = _Surveyor()

    def run(*args: Any) -> None:
        untouched = set(map(id, args))
        for y in replay(jaxpr, args, surveyor, facts):
            if is_weight(y) and y.is_packed and not y.is_lookup and id(y) not in untouched:
                for leaf in y.leaves:
                    surveyor.findings[leaf].fallbacks.add("return")

    jax.eval_shape(run, *args)
    products: dict[tuple[int, ...], tuple[int, set[int]]] = {}
    for leaf, found in surveyor.findings.items():
        for site in (use.site for use in found.products):
            products.setdefault(site.position, (1 - site.side, set()))[1].add(leaf)
    flow = Flow(jaxpr, products)
    for leaf, found in surveyor.findings.items():
        found.inputs, found.routes = flow.inputs[leaf], leaf in flow.routers
    return surveyor.findings


def survey_tree(
    trace: Callable[[Any], Any], leaves: Sequence[Leaf], structure: Structure
) -> dict[int, Findings]:
    """What `trace(tree)` does with each leaf of floats, by its index."""
    check_parameters(leaves)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    return survey_arrays(trace_on_floats(trace, leaves, structure, arrays), arrays)


def survey_arrays(jaxpr: AnyJaxpr, arrays: Mapping[int, Any], *others: Any) -> dict[int, Findings]:
    """For a jaxpr from `trace_on_floats`."""
    weights = [
        Weight.of(i, x) if jnp.issubdtype(x.dtype, jnp.floating) else x for i, x in arrays.items()
    ]
    return survey(jaxpr, [*weights, *others])


def trace_on_floats(
    trace: Callable[..., Any],
    leaves: Sequence[Leaf],
    structure: Structure,
    arrays: dict[int, Any],
    *args: Any,
) -> AnyJaxpr:
    """`trace(tree, *args)` as a function of the leaves with these indices, and of those of `args`.

    It takes QArrays as floats.
    """

    def flat(values: list[jax.Array], *args: Any) -> list[jax.Array]:
        standins = dict(zip(arrays, values, strict=True))
        tree = structure.unflatten(standins.get(i, leaf.value) for i, leaf in enumerate(leaves))
        return [y for y in jax.tree.leaves(trace(tree, *args)) if isinstance(y, jax.Array)]

    with stand_ins(StandIns.OBSERVED):
        return jax.make_jaxpr(flat)([*map(float_type, arrays.values())], *args)
