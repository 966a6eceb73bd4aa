"""Functions that are lowered one way for XLA, and another way for `jax.export`.

An export rule works on MLIR values rather than tracers, so that it can see which are constants.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir

from jaxq import _jax_internals as internals
from jaxq._numerics.meshes import with_auto_axes

ArrayFunction = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Value:
    """An array in the module that is being built."""

    ir: Any
    aval: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    def retyped(self, value: Any, dtype: Any, shape: Sequence[int]) -> "Value":
        return Value(value, self.aval.update(shape=tuple(shape), dtype=jnp.dtype(dtype)))


def operands_of(ctx: Any, values: Sequence[Any], tree: Any) -> Any:
    return tree.unflatten(map(Value, values, ctx.avals_in))


def emit(ctx: Any, fn: Callable[..., Any], *args: Any) -> Any:
    """Adds `fn(*args)` to the module. The leaves of the arguments and the result are `Value`s."""
    leaves, tree = jax.tree.flatten(args)
    trace = jax.make_jaxpr(lambda *flat: fn(*jax.tree.unflatten(tree, flat)), return_shape=True)
    jaxpr, result = trace(*(leaf.aval for leaf in leaves))
    values = internals.lower_jaxpr(ctx, jaxpr, [leaf.ir for leaf in leaves])
    return jax.tree.unflatten(jax.tree.structure(result), map(Value, values, jaxpr.out_avals))


def composite(
    ctx: Any, name: str, attributes: dict[str, Any], fn: Callable[..., jax.Array], *args: Value
) -> Value:
    """A `stablehlo.composite` that `fn` decomposes, for operands of concrete shapes.

    `lax.composite` would put a module's symbolic dimensions before the operands, and before
    JAX 0.12 fails in such a module.
    """
    types = [arg.ir.type for arg in args]
    function, inner = internals.add_function(ctx, name, types)
    with ir.InsertionPoint(body := function.add_entry_block()):
        result = emit(inner, fn, *map(Value, body.arguments, (arg.aval for arg in args)))
        func.ReturnOp([result.ir])
    signature = ir.FunctionType.get(types, [result.ir.type])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    composite_op: Any = stablehlo.CompositeOp  # jaxlib's stub describes another constructor
    op = composite_op(
        signature.results,
        [arg.ir for arg in args],
        name=ir.StringAttr.get(name),
        decomposition=ir.FlatSymbolRefAttr.get(function.name.value),
        composite_attributes=mlir.ir_attribute(attributes),
        version=mlir.i32_attr(1),
    )
    return Value(op.results[0], result.aval)


def with_export_rule(rule: Callable[..., Value]) -> Callable[[ArrayFunction], ArrayFunction]:
    """A decorator. In an export, `rule(ctx, *args)` is lowered in the place of `fn(*args)`.

    The rule's arguments have `Value`s for arrays. Under `vmap`, each has more leading axes.
    """

    def decorate(fn: ArrayFunction) -> ArrayFunction:
        @functools.wraps(fn, updated=())
        def bind(*args: Any) -> jax.Array:
            leaves, tree = jax.tree.flatten(args)
            return _exportable_p.bind(*leaves, call=_Call(fn, rule, tree))

        return bind

    return decorate


class _Call(NamedTuple):
    fn: ArrayFunction
    rule: Callable[..., Value]
    tree: Any  # of the arguments

    def flat(self, *leaves: Any) -> jax.Array:
        return self.fn(*self.tree.unflatten(leaves))


def _lower(ctx: Any, *values: Any, call: _Call) -> Sequence[Any]:
    def on_auto_axes(*leaves: jax.Array) -> jax.Array:
        bind = functools.partial(_exportable_p.bind, call=call)
        return with_auto_axes(bind, leaves, lambda _: ctx.avals_out[0].sharding)

    if not internals.is_exporting(ctx):
        return mlir.lower_fun(call.flat, multiple_results=False)(ctx, *values)
    if any(any(aval.sharding.spec) for aval in ctx.avals_in):
        return mlir.lower_fun(on_auto_axes, multiple_results=False)(ctx, *values)
    return [call.rule(ctx, *operands_of(ctx, values, call.tree)).ir]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> tuple[Any, Any]:
    nonzero = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}

    def of_nonzero(varied: dict[int, jax.Array]) -> jax.Array:
        return call.flat(*(dict(enumerate(primals)) | varied).values())

    _, dy = jax.jvp(of_nonzero, ({i: primals[i] for i in nonzero},), (nonzero,))
    y = _exportable_p.bind(*primals, call=call)
    return y, ad.Zero(jax.typeof(y).to_tangent_aval()) if dy.dtype == jax.float0 else dy


def _batch(leaves: Sequence[Any], axes: Sequence[Any], *, call: _Call) -> tuple[Any, int]:
    stacked = jax.vmap(lambda *leaves: call.tree.unflatten(leaves), tuple(axes))

    def rule(ctx: Any, *leaves: Value) -> Value:
        return call.rule(ctx, *emit(ctx, stacked, *leaves))

    mapped = _Call(jax.vmap(call.flat, tuple(axes)), rule, jax.tree.structure(tuple(leaves)))
    return _exportable_p.bind(*leaves, call=mapped), 0


_exportable_p = core.Primitive("exportable")
_exportable_p.def_impl(lambda *leaves, call: call.flat(*leaves))
_exportable_p.def_abstract_eval(lambda *avals, call: jax.make_jaxpr(call.flat)(*avals).out_avals[0])
ad.primitive_jvps[_exportable_p] = _jvp
batching.primitive_batchers[_exportable_p] = _batch
internals.register_uncached_lowering(_exportable_p, _lower)
