"""A function with one form for XLA and another for `jax.export`, chosen when it is lowered.

The exported form works on MLIR values, so that it can see which of them are constants.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir

from jaxq._numerics.meshes import with_auto_axes

# A cached rule sees only the arguments of a function. JAX means to drop this option one day, and
# constants will then be exported as arguments are.
UNCACHED: dict[str, Any] = (
    {"cacheable": False}
    if "cacheable" in inspect.signature(mlir.register_lowering).parameters
    else {}
)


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


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def operands_of(ctx: Any, values: Sequence[Any], tree: Any) -> Any:
    return tree.unflatten(map(Value, values, ctx.avals_in))


def emit(ctx: Any, fn: Callable[..., Any], *args: Any) -> Any:
    """Adds `fn(*args)` to the module. The leaves of the arguments and the result are `Value`s."""
    leaves, tree = jax.tree.flatten(args)
    avals = [leaf.aval for leaf in leaves]
    trace = jax.make_jaxpr(lambda *flat: fn(*jax.tree.unflatten(tree, flat)), return_shape=True)
    jaxpr, result = trace(*avals)
    inner = ctx.replace(avals_in=avals, avals_out=jaxpr.out_avals)
    values = mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(inner, *(leaf.ir for leaf in leaves))
    return jax.tree.unflatten(jax.tree.structure(result), map(Value, values, jaxpr.out_avals))


def composite(
    ctx: Any, name: str, attributes: dict[str, Any], fn: Callable[..., jax.Array], *args: Value
) -> Value:
    """A `stablehlo.composite` that `fn` decomposes, for operands of concrete shapes.

    `lax.composite` would put a module's symbolic dimensions before the operands, and before
    JAX 0.12 fails in such a module.
    """
    module = ctx.module_context
    concrete = module.replace(
        shape_poly_state=mlir.ShapePolyLoweringState((), None),
        lowering_cache={},
        cached_primitive_lowerings={},
    )
    types = [arg.ir.type for arg in args]
    # jaxlib's stubs describe other constructors than the ones that these have.
    func_op: Any = func.FuncOp
    composite_op: Any = stablehlo.CompositeOp
    function = func_op(name, (types, []), visibility="private", ip=module.ip)
    module.symbol_table.insert(function)
    with ir.InsertionPoint(body := function.add_entry_block()):
        inner = ctx.replace(module_context=concrete, dim_var_values=(), const_lowering={})
        result = emit(inner, fn, *map(Value, body.arguments, (arg.aval for arg in args)))
        func.ReturnOp([result.ir])
    signature = ir.FunctionType.get(types, [result.ir.type])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    op = composite_op(
        signature.results,
        [arg.ir for arg in args],
        name=ir.StringAttr.get(name),
        decomposition=ir.FlatSymbolRefAttr.get(function.name.value),
        composite_attributes=mlir.ir_attribute(attributes),
        version=mlir.i32_attr(1),
    )
    return Value(op.results[0], result.aval)


class _Forms(NamedTuple):
    """Both take an `Exportable`'s arguments, and `exported` a lowering context before them."""

    plain: Callable[..., Any]
    exported: Callable[..., Any]
    tree: Any

    def flat(self, *leaves: Any) -> list[jax.Array]:
        return jax.tree.leaves(self.plain(*self.tree.unflatten(leaves)))


class Exportable:
    """Makes a jitted function of pytrees a primitive, whose `exported` form may be set later.

    That is called as `exported(ctx, *args)`, with `Value`s for arrays. Under `vmap`, every one of
    them has more leading axes.
    """

    def __init__(
        self, plain: Callable[..., Any], exported: Callable[..., Any] | None = None
    ) -> None:
        functools.update_wrapper(self, plain, updated=())
        self.plain = plain
        self.exported: Callable[..., Any] = exported or (lambda ctx, *args: emit(ctx, plain, *args))

    def __call__(self, *args: Any) -> jax.Array:
        (result,) = self._bind(args)
        return result

    def returning_tree(self, *args: Any) -> Any:
        structure = jax.tree.structure(jax.eval_shape(self.plain, *args))
        return jax.tree.unflatten(structure, self._bind(args))

    def _bind(self, args: Any) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(args)
        return _by_export_p.bind(*leaves, forms=_Forms(self.plain, self.exported, tree))


def _lower(ctx: Any, *values: Any, forms: _Forms) -> Sequence[Any]:
    def on_auto_axes(*leaves: jax.Array) -> list[jax.Array]:
        bind = functools.partial(_by_export_p.bind, forms=forms)
        return with_auto_axes(bind, leaves, lambda _: [aval.sharding for aval in ctx.avals_out])

    if not is_exporting(ctx):
        return mlir.lower_fun(forms.flat)(ctx, *values)
    if any(any(aval.sharding.spec) for aval in ctx.avals_in):
        return mlir.lower_fun(on_auto_axes)(ctx, *values)
    result = forms.exported(ctx, *operands_of(ctx, values, forms.tree))
    return [leaf.ir for leaf in jax.tree.leaves(result)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, forms: _Forms) -> tuple[Any, Any]:
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}

    def of_moving(changed: dict[int, jax.Array]) -> list[jax.Array]:
        return forms.flat(*(dict(enumerate(primals)) | changed).values())

    _, changes = jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
    results = _by_export_p.bind(*primals, forms=forms)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if t.dtype == jax.float0 else t
        for y, t in zip(results, changes, strict=True)
    ]


def _batch(leaves: Sequence[Any], axes: Sequence[Any], *, forms: _Forms) -> tuple[Any, Any]:
    stacked = jax.vmap(lambda *leaves: forms.tree.unflatten(leaves), tuple(axes))

    def exported(ctx: Any, *leaves: Value) -> Any:
        return forms.exported(ctx, *emit(ctx, stacked, *leaves))

    mapped = _Forms(jax.vmap(forms.flat, tuple(axes)), exported, jax.tree.structure(tuple(leaves)))
    results = _by_export_p.bind(*leaves, forms=mapped)
    return results, [0] * len(results)


_by_export_p = core.Primitive("by_export")
_by_export_p.multiple_results = True
_by_export_p.def_impl(lambda *leaves, forms: forms.flat(*leaves))
_by_export_p.def_abstract_eval(lambda *avals, forms: jax.make_jaxpr(forms.flat)(*avals).out_avals)
ad.primitive_jvps[_by_export_p], batching.primitive_batchers[_by_export_p] = _jvp, _batch
mlir.register_lowering(_by_export_p, _lower, **UNCACHED)
