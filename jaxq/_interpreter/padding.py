"""Follows a mask's tokens through a jaxpr, so that each product knows which rows are padding.

Every value that depends on the tokens gets a shadow, which says of each entry whether it belongs to
padding, to a real token, or to neither. Whatever moves the value moves its shadow, so a model may
flatten, sort or route its tokens as it likes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jaxq import _jax_internals as internals
from jaxq._interpreter.equations import moved_label
from jaxq._interpreter.primitives import REARRANGEMENTS
from jaxq._interpreter.sites import PRODUCTS, padding_p
from jaxq._interpreter.walk import results_list, walk
from jaxq._jax_internals import AnyJaxpr, Equation, operand_of, result_of, results_of
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import match_varying_axes, replicated
from jaxq._qarray.leaves import broadcasts

# A maximum over entries is then real if any of them is.
_NEITHER, _PADDING, _REAL = map(np.int8, range(3))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Shadow:
    """What each entry of a value belongs to.

    Attributes:
        kinds: They broadcast against the value, and have length 1 where they are constant.
        moves: How many steps have moved them since the batch.
        is_chosen: Whether tokens looked the value up, so that it may be a weight.
    """

    kinds: Any
    moves: int = dataclasses.field(default=0, metadata={"static": True})
    is_chosen: bool = dataclasses.field(default=False, metadata={"static": True})


Shadows = Sequence[_Shadow | None]


def with_padding(jaxpr: AnyJaxpr, batch_leaves: int, mask: Any) -> AnyJaxpr:
    """The jaxpr, whose last inputs are a batch, with a mask as one more input.

    After its own results come as many more, which are true where those belong to padding.
    """

    def run(*args: Any) -> list[Any]:
        args, mask = args[:-1], args[-1]
        kinds = jnp.where(replicated(mask), _REAL, _PADDING)
        first = len(args) - batch_leaves
        shadows = [_seed(kinds, x.shape) for x in args[first:]]
        if not any(shadows):
            raise ValueError(
                f"the mask has shape {mask.shape}, and no array of the batch has those axes: "
                f"{', '.join(str(x.shape) for x in args[first:])}; give it an entry for each token"
            )
        results, shadows = _walk(jaxpr, args, [None] * first + shadows)
        return [*results, *(s.kinds == _PADDING if s else False for s in shadows)]

    return jax.make_jaxpr(run)(*jaxpr.in_avals, mask)


def _seed(kinds: jax.Array, shape: Shape) -> _Shadow | None:
    """The shadow of an array of the batch, if it has the mask's axes next to each other."""
    own, axes = [n for n in kinds.shape if n != 1], [a for a, n in enumerate(shape) if n != 1]
    for first in range(len(axes) - len(own) + 1):
        if [shape[a] for a in axes[first : first + len(own)]] == own:
            run = axes[first : first + len(own)]
            return _Shadow(kinds.reshape([n if a in run else 1 for a, n in enumerate(shape)]))
    return None


def _walk(jaxpr: AnyJaxpr, args: Sequence[Any], given: Shadows) -> tuple[list[Any], list[Any]]:
    """The results, and their shadows."""
    marked: dict[Any, jax.Array] = {}  # so that products which share an input still do

    def step(_: int, eqn: Equation, pairs: list[Any]) -> list[Any]:
        operands, before = [x for x, _ in pairs], [shadow for _, shadow in pairs]
        with internals.context_of(eqn):
            if any(before) and internals.bodies_of(eqn):
                results, after = _CALLS.get(eqn.primitive.name, _inline)(eqn, operands, before)
            else:
                after = _after(eqn, operands, before) if any(before) else [None] * len(eqn.outvars)
                for side, axes, padding in _paddings(eqn, before, after):
                    if (key := (id(eqn.invars[side]), axes)) not in marked:
                        marked[key] = padding_p.bind(operands[side], padding)
                    operands[side] = marked[key]
                results = results_list(eqn, internals.bind(eqn, operands))
        return list(zip(results, after, strict=True))

    pairs = walk(jaxpr, list(zip(args, given, strict=True)), step, lambda _, x: (x, None))
    return [y for y, _ in pairs], [shadow for _, shadow in pairs]


def _paddings(eqn: Equation, before: Shadows, after: Shadows) -> list[tuple[int, Any, jax.Array]]:
    """For a product of tokens and a weight: the tokens' side, a cache key, and the padded rows."""
    if eqn.primitive.name not in PRODUCTS:
        return []
    for side in (0, 1):
        own, other = before[side], before[1 - side]
        if own and (other is None or other.is_chosen):
            if eqn.primitive.name == "conv_general_dilated":
                return [(side, id(eqn), after[0].kinds == _PADDING)] if after[0] else []
            axes = _dimensions(eqn)[0][side]
            return [(side, tuple(axes), own.kinds.max(axes, keepdims=True) == _PADDING)]
    return []


def _dimensions(eqn: Equation) -> Any:
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def _after(eqn: Equation, operands: Sequence[Any], before: Shadows) -> Shadows:
    name, present = eqn.primitive.name, [s for s in before if s]
    rule = _RULES.get("scatter" if name.startswith("scatter") else name)
    row = REARRANGEMENTS.get(name)
    if name == "gather" and before[1] and (before[0] is None or before[0].is_chosen):
        offsets = eqn.params["dimension_numbers"].offset_dims
        return [_Shadow(jnp.expand_dims(before[1].kinds.max(-1), offsets), before[1].moves, True)]
    if row and not any(moved := before if row.join_axis else before[:1]):
        return [None] * len(eqn.outvars)
    if row and row.axes is None:
        return before
    if row:
        ranks = (operand_of(eqn, i).ndim for i in range(len(moved)))
        labels = [_kinds(s, n).astype("float32") for s, n in zip(moved, ranks, strict=True)]
        others = [replicated(jnp.asarray(x)) for x in operands[len(moved) :]]
        each = [
            jnp.where(abs(y - 1) <= 1, y, 0).astype("int8")
            for y in moved_label(eqn, row, labels, others)
        ]
    elif rule:
        each = rule(eqn, [replicated(jnp.asarray(x)) for x in operands], before)
    elif name.startswith(("reduce", "arg")) and (
        axes := eqn.params.get("axes", eqn.params.get("dimensions"))
    ):
        each = [present[0].kinds.max(axes)] * len(eqn.outvars)
    else:
        return [_in_place(eqn, y, before) for y in results_of(eqn)]
    moves, is_chosen = min(s.moves for s in present) + 1, bool(row and present[0].is_chosen)
    return [None if kinds is None else _Shadow(kinds, moves, is_chosen) for kinds in each]


def _kinds(shadow: _Shadow | None, ndim: int) -> jax.Array:
    return shadow.kinds if shadow else jnp.full((1,) * ndim, _NEITHER)


def _whole(shadow: _Shadow | None, like: Any) -> jax.Array:
    return jnp.broadcast_to(_kinds(shadow, len(like.shape)), like.shape)


def _either(a: jax.Array, b: jax.Array) -> jax.Array:
    """What a real token and a padding one make together, as an attention score, is padding."""
    return jnp.where((a == _PADDING) | (b == _PADDING), _PADDING, jnp.maximum(a, b))


def _in_place(eqn: Equation, result: Any, before: Shadows) -> _Shadow | None:
    """For a primitive that leaves each token where it is, as arithmetic does."""
    shape, name, fitting = getattr(result, "shape", ()), eqn.primitive.name, []
    for shadow in filter(None, before):
        own = shadow.kinds.shape
        own = own[: max((a + 1 for a, n in enumerate(own) if n != 1), default=0)]
        if broadcasts(own, shape[: len(own)]):
            kinds = shadow.kinds.reshape(own + (1,) * (len(shape) - len(own)))
            fitting.append(_Shadow(kinds, shadow.moves))
    if not fitting and shape:
        raise ValueError(f"the mask cannot be followed through {name}; use batches with no padding")
    if name in internals.OPAQUE_CALLS:
        internals.warn_at(eqn, f"the mask takes {name} to leave each token in its place")
        fitting = fitting[:1]
    # An entry belongs to its own token, even if a recurrence or a shift adds others to it.
    kept = [
        s
        for s in fitting
        if not any(t.moves < s.moves and broadcasts(s.kinds.shape, t.kinds.shape) for t in fitting)
    ]
    if not kept:
        return None
    kinds = functools.reduce(_either, {id(s.kinds): s.kinds for s in kept}.values())
    # Pieces that are padded and added, as `associative_scan` interleaves, fill each other's gaps.
    for other in {id(s.kinds): s.kinds for s in fitting if all(s is not k for k in kept)}.values():
        kinds = jnp.where(kinds == _NEITHER, other, kinds)
    return _Shadow(kinds, min(s.moves for s in kept))


def _dot(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    contracted, batch = numbers = _dimensions(eqn)
    if eqn.primitive.name != "dot_general":  # a ragged dot keeps its rows
        if not before[0]:
            return [None]
        rows = before[0].kinds.max(contracted[0])
        return [rows.reshape(rows.shape + (1,) * (result_of(eqn).ndim - rows.ndim))]
    if before[0] and before[1] and before[1].is_chosen:
        before = before[0], None
    kinds = [_kinds(s, x.ndim) for s, x in zip(before, operands, strict=True)]
    free = [
        [a for a in range(x.ndim) if a not in (*c, *b)]
        for x, c, b in zip(kinds, contracted, batch, strict=True)
    ]

    def varies(axes: Any) -> bool:
        return any(x.shape[a] != 1 for x, own in zip(kinds, axes, strict=True) for a in own)

    side = min((i for i in (0, 1) if before[i]), key=lambda i: before[i].moves)  # type: ignore[union-attr]
    has_features = any(kinds[side].shape[a] < operands[side].shape[a] for a in free[side])
    is_fixed = before[1 - side] is None
    # It chooses tokens, as a dispatch mask does, or a fixed matrix mixes them.
    if varies(contracted) and (not varies(free) or (is_fixed and has_features)):
        real = [i != side or kinds[side] != _PADDING for i in (0, 1)]
        terms = [x != 0 for x in operands]
        if is_fixed:
            terms[1 - side] = _own_terms(terms[1 - side], contracted[1 - side], free[1 - side])

        def has_term(*kept: Any) -> jax.Array:
            x, y = ((x & k).astype("float32") for x, k in zip(terms, kept, strict=True))
            return lax.dot_general(x, y, numbers) > 0

        return [
            jnp.where(has_term(*real), _REAL, jnp.where(has_term(True, True), _PADDING, _NEITHER))
        ]
    x, y = (
        each.transpose(*b, *f, *c).max(range(len(b) + len(f), each.ndim))
        for each, b, f, c in zip(kinds, batch, free, contracted, strict=True)
    )
    x = jnp.expand_dims(x, range(x.ndim, x.ndim + len(free[1])))
    return [_either(x, jnp.expand_dims(y, range(len(batch[1]), len(batch[1]) + len(free[0]))))]


def _own_terms(terms: jax.Array, contracted: Sequence[int], free: Sequence[int]) -> jax.Array:
    """A square matrix leaves a token in its place wherever its diagonal is not zero."""
    if len(contracted) != 1 or [terms.shape[a] for a in free] != [terms.shape[contracted[0]]]:
        return terms
    rows, columns = (lax.broadcasted_iota("int32", terms.shape, a) for a in (*contracted, *free))
    own = terms & (rows == columns)
    return jnp.where(own.any(contracted, keepdims=True), own, terms)


def _fft(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    """A real FFT halves the last axis, so pairs of tokens share an entry until the inverse."""
    kinds = _kinds(before[0], operands[0].ndim)
    old, new = kinds.shape[-1], result_of(eqn).shape[-1]
    if old in (1, new):
        return [kinds]
    if old < new:
        return [kinds[..., np.arange(new) // 2]]
    return [_either(*(kinds[..., np.minimum(2 * np.arange(new) + i, old - 1)] for i in (0, 1)))]


def _windows(kinds: jax.Array, old: Shape, new: Shape, *window: Any) -> jax.Array:
    """Where the lengths stay, so do the tokens. Otherwise a window is real if any entry is."""
    if all(n == 1 or a == b for n, a, b in zip(kinds.shape, old, new, strict=True)):
        return kinds
    return lax.reduce_window(jnp.broadcast_to(kinds, old), _NEITHER, lax.max, *window)


def _convolution(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    if not before[0]:
        return [None]
    params, (x, w) = eqn.params, operands
    inputs, kernel, outputs = params["dimension_numbers"]
    old = x.shape[inputs[0]], 1, *(x.shape[a] for a in inputs[2:])
    new = old[0], 1, *(result_of(eqn).shape[a] for a in outputs[2:])
    kinds = _windows(
        before[0].kinds.transpose(inputs).max(1, keepdims=True),
        old,
        new,
        (1, 1, *(w.shape[a] for a in kernel[2:])),
        (1, 1, *params["window_strides"]),
        ((0, 0), (0, 0), *params["padding"]),
        (1, 1, *params["lhs_dilation"]),
        (1, 1, *params["rhs_dilation"]),
    )
    return [kinds.transpose(np.argsort(outputs))]


def _pool(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    kinds, old, new = _kinds(before[0], operands[0].ndim), operands[0].shape, result_of(eqn).shape
    return [_windows(kinds, old, new, *(eqn.params[name] for name in names))] * len(eqn.outvars)


def _sort(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    kinds, axis = next(filter(None, before)).kinds, eqn.params["dimension"]
    if kinds.shape[axis] != 1:
        keys = operands[: eqn.params["num_keys"]]
        kinds = lax.sort((*keys, jnp.broadcast_to(kinds, keys[0].shape)), axis, True, len(keys))[-1]
    return [kinds] * len(eqn.outvars)


def _top_k(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    kinds = _kinds(before[0], operands[0].ndim)
    axis = eqn.params.get("axis", eqn.params.get("reduction_dimension", -1))
    if kinds.shape[axis] != 1:
        kinds = jnp.take_along_axis(
            _whole(before[0], operands[0]), internals.bind(eqn, operands)[1], axis
        )
    return [kinds] * 2


def _scatter(eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    if not before[0] and not before[2]:
        return [None]
    old, new = _whole(before[0], operands[0]), _whole(before[2], operands[2])
    scatter = lax.scatter if eqn.primitive.name == "scatter" else lax.scatter_max
    return [
        scatter(old, operands[1], new, eqn.params["dimension_numbers"], mode=eqn.params["mode"])
    ]


def _on_whole(count: int, eqn: Equation, operands: Sequence[Any], before: Shadows) -> list[Any]:
    """For a primitive that moves the entries of its first `count` operands."""
    if not any(before[:count]):
        return [None]
    whole = map(_whole, before[:count], operands[:count])
    return [internals.bind(eqn, match_varying_axes([*whole, *operands[count:]]))]


# rule(eqn, operands, their shadows) gives the kinds of each result.
_RULES: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(["dot_general", "ragged_dot_general"], _dot),
    "conv_general_dilated": _convolution,
    **{f"reduce_window{kind}": _pool for kind in ("", "_sum", "_max", "_min")},
    "fft": _fft,
    "sort": _sort,
    **dict.fromkeys(["top_k", "approx_top_k"], _top_k),
    "scatter": _scatter,
    **dict.fromkeys(["pad", "dynamic_update_slice"], functools.partial(_on_whole, 2)),
    **dict.fromkeys(["all_gather", "all_to_all", "ppermute"], functools.partial(_on_whole, 1)),
}


def _inline(eqn: Equation, operands: Sequence[Any], before: Shadows) -> Any:
    return _walk(internals.body_of(eqn), operands, before)


def _common(each: Shadows, like: Any) -> _Shadow | None:
    """An empty shadow whose shape holds any of these, as a loop or a branch needs."""
    if not (present := [s for s in each if s]):
        return None
    kinds = jnp.full(jnp.broadcast_shapes(*(s.kinds.shape for s in present)), _NEITHER)
    return _Shadow(match_varying_axes([kinds, like])[0], max(s.moves for s in present))


def _fitted(shadows: Shadows, types: Shadows) -> list[Any]:
    def fitted(shadow: _Shadow | None, type: _Shadow) -> _Shadow:
        return _Shadow(type.kinds * 0 + _kinds(shadow, type.kinds.ndim), type.moves)

    return [type and fitted(s, type) for s, type in zip(shadows, types, strict=True)]


def _carried(step: Callable[..., Any], values: Sequence[Any], start: Shadows) -> list[Any]:
    """A loop's first shadows, widened until `step(values, shadows)` gives ones that fit them."""

    def shapes(shadows: Shadows) -> list[Any]:
        return [s and s.kinds.shape for s in shadows]

    types = list(start)
    while True:
        after = jax.eval_shape(lambda *state: step(*state)[1], values, types)[: len(values)]
        wider = [_common(pair, x) for *pair, x in zip(types, after, values, strict=True)]
        if shapes(wider) == shapes(types):
            return [s and dataclasses.replace(s, moves=s.moves + 1) for s in _fitted(start, wider)]
        types = wider


def _scan(eqn: Equation, operands: Sequence[Any], before: Shadows) -> Any:
    consts, count = internals.scan_counts(eqn)
    first, length = consts + count, eqn.params["length"]

    def along(s: _Shadow) -> _Shadow:
        return dataclasses.replace(s, kinds=jnp.broadcast_to(s.kinds, (length, *s.kinds.shape[1:])))

    def run(values: Any, shadows: Any, x: Any, x_shadows: Any) -> Any:
        args = [*operands[:consts], *values, *x]
        return _walk(internals.body_of(eqn), args, [*before[:consts], *shadows, *x_shadows])

    def step(carry: Any, layer: Any) -> Any:
        results, after = run(*carry, *layer)
        return (results[:count], _fitted(after[:count], start)), (results[count:], after[count:])

    xs = operands[first:], [s and along(s) for s in before[first:]]
    one = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), xs)
    start = _carried(lambda *state: run(*state, *one), operands[consts:first], before[consts:first])
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, (list(operands[consts:first]), start), xs, **options)
    return [*carry[0], *ys[0]], [*carry[1], *ys[1]]


def _while(eqn: Equation, operands: Sequence[Any], before: Shadows) -> Any:
    first, last = internals.while_bounds(eqn)

    def run(values: Any, shadows: Any) -> Any:
        args = [*operands[first:last], *values]
        return _walk(eqn.params["body_jaxpr"], args, [*before[first:last], *shadows])

    def test(state: Any) -> jax.Array:
        args = [*operands[:first], *state[0]]
        (running,) = _walk(eqn.params["cond_jaxpr"], args, [None] * len(args))[0]
        if jnp.ndim(running):
            raise ValueError("the mask cannot be followed through a while_loop under vmap")
        return running

    def step(state: Any) -> Any:
        results, after = run(*state)
        return results, _fitted(after, start)

    start = _carried(run, operands[last:], before[last:])
    return lax.while_loop(test, step, (list(operands[last:]), start))


def _cond(eqn: Equation, operands: Sequence[Any], before: Shadows) -> Any:
    branches = [functools.partial(_walk, body, given=before[1:]) for body in eqn.params["branches"]]
    each = zip(*(jax.eval_shape(branch, operands[1:])[1] for branch in branches), strict=True)
    types = [_common(shadows, operands[0]) for shadows in each]

    def run(branch: Any, args: Any) -> Any:
        results, after = branch(args)
        return results, _fitted(after, types)

    return lax.switch(operands[0], [functools.partial(run, b) for b in branches], operands[1:])


def _shard_map(eqn: Equation, operands: Sequence[Any], before: Shadows) -> Any:
    options = internals.shard_map_options(eqn)
    inputs, outputs = (list(options.pop(name)) for name in ("in_specs", "out_specs"))

    def body(args: Any, kinds: Any) -> Any:
        given = [s and dataclasses.replace(s, kinds=k) for s, k in zip(before, kinds, strict=True)]
        results, after = _walk(internals.body_of(eqn), args, given)
        return results, [
            s and _Shadow(whole(s, y), s.moves) for s, y in zip(after, results, strict=True)
        ]

    def whole(shadow: _Shadow, y: jax.Array) -> jax.Array:
        kinds = _whole(shadow, y)
        own, theirs = (jax.typeof(x).manual_axis_type.varying for x in (kinds, y))
        return lax.pmax(kinds, tuple(own - theirs)) if own - theirs else kinds

    def placed(kinds: jax.Array, spec: Any) -> jax.Array:
        mesh = options["mesh"]
        return jax.reshard(kinds, NamedSharding(mesh, spec)) if mesh.explicit_axes else kinds

    kinds = [
        s and placed(_whole(s, x), spec)
        for s, x, spec in zip(before, operands, inputs, strict=True)
    ]
    mapped = jax.shard_map(body, in_specs=(inputs, inputs), out_specs=(outputs, outputs), **options)
    results, after = mapped(list(operands), kinds)
    return results, jax.tree.map(replicated, after)


_CALLS = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
