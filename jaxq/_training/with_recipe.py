"""`with_recipe`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxq._interpreter import jaxprs
from jaxq._interpreter.call import open_call, run_call
from jaxq._interpreter.primitives import with_traced_shardings
from jaxq._interpreter.sites import Event, FloatOp, Handler, Multiply, Phase, Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.operations import Dot
from jaxq._qarray.qarray import as_floats, is_qarray
from jaxq._training.product import as_matrices, trained_experts, trained_product
from jaxq._training.recipe import Recipe, is_stochastic
from jaxq._trees.conventions import classify
from jaxq._trees.paths import Leaf, flatten, listed
from jaxq._trees.rules import Rule, assign_rules, format_of

P = ParamSpec("P")
Result = TypeVar("Result")


def with_recipe(
    fn: Callable[P, Result],
    recipe: Recipe | str,
    *,
    key: jax.Array | None = None,
    exclude: Sequence[str] | str = (),
) -> Callable[P, Result]:
    """Runs a model's matmuls narrow, in both passes, over float master weights.

    Differentiate the result as you would `fn`. Embeddings, biases and norms stay in floats, and so
    does any product of two activations. A warning names a weight that cannot be narrow.

    Args:
        fn: `fn(params, ...)`, a callable module, or one's method. It is traced as by `jax.jit`.
        recipe: A `Recipe`, or "fp8", "fp8-blockwise", "mxfp8", "nvfp4" or "int8".
        key: A PRNG key, new at each step, for stochastic rounding. The last two presets need it.
        exclude: Patterns, as in a `Rule`, for the weights to keep in floats.

    >>> import jax, jax.numpy as jnp, jaxq
    >>> loss = jaxq.with_recipe(lambda p, x: (x @ p["kernel"]).sum(), "mxfp8")
    >>> jax.grad(loss)({"kernel": jnp.ones((2, 1))}, jnp.array([[1.03, 2.0]]))["kernel"].tolist()
    [[1.0], [2.0]]
    """
    if not callable(fn):
        raise TypeError(
            f"with_recipe needs a function, such as model.apply, got {type(fn).__name__}"
        )
    recipe = Recipe.preset(recipe)
    if key is None and is_stochastic(recipe):
        raise ValueError("this recipe rounds stochastically; pass a new key= at each step")
    rules = [
        Rule(pattern, None) for pattern in ([exclude] if isinstance(exclude, str) else exclude)
    ]

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = open_call(fn, args, kwargs)
        weights = _weights_of(call, rules)
        handler = _Train(recipe, key, {~i: leaf.path for i, leaf in enumerate(weights)})
        floats = {id(leaf.value): ~i for i, leaf in enumerate(weights)}
        result = run_call(call, lambda _: handler, floats=floats)
        if not handler.met:
            raise ValueError(
                "no weight reaches a matmul, so the recipe would do nothing; fn must run the model "
                "on the parameters that are its first argument"
            )
        return result

    return wrapped


def _weights_of(call: Any, rules: Sequence[Rule]) -> list[Leaf]:
    """Those of a module that is called, or else of the first argument."""
    fn, args, _ = call
    leaves = flatten(fn)[0]
    for tree in args[:2]:  # a Linen method's object holds no arrays
        leaves = leaves if any(leaf.is_array for leaf in leaves) else flatten(tree)[0]
    if not any(leaf.is_array for leaf in leaves):
        raise ValueError("with_recipe found no parameters; pass them as fn's first argument")
    roles = [kind.role for kind in classify(leaves)]
    assigned = assign_rules([*rules, "int8"], leaves, roles)  # any bare format takes the weights
    pairs = zip(leaves, assigned, strict=True)
    return [leaf for leaf, rule in pairs if format_of(rule) and not is_qarray(leaf.value)]


@dataclasses.dataclass(eq=False)
class _Train(Handler):
    """`paths` has the float weights, whose indices are negative. Any others are QArrays."""

    recipe: Recipe
    key: jax.Array | None
    paths: dict[int, str]
    met: bool = False

    holds_arrays = takes_ragged = True

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        if not all(leaf in self.paths for leaf in w.leaves):
            return Multiply().product(site, x, w)
        if site.phase is not Phase.FORWARD:
            raise ValueError(
                "the function given to with_recipe differentiates the model, which hides the "
                "backward products; call jax.grad outside with_recipe"
            )
        self.met, x, op = True, as_floats(x), site.op
        if not x.size or not w.value.size or not jnp.issubdtype(x.dtype, jnp.floating):
            return Multiply().product(site, x, w)
        if isinstance(op, Dot):
            dims = op.dims
            rows = as_matrices(x, dims.x_batch, dims.x_free(x.ndim), dims.x_contracted)
            matrices = as_matrices(
                w.value, dims.w_batch, dims.w_contracted, dims.w_free(w.value.ndim)
            )
            y = trained_product(self.recipe, rows, matrices, self.key, None)
            return y.reshape(op.result_shape(x.shape, w.value.shape)).astype(op.dtype)
        if _is_plain_ragged_dot(site, x, w):
            run = functools.partial(trained_experts, self.recipe)
            y = with_traced_shardings(run, site.eqn, (x, w.value, self.key, *op.other_operands))
            return y.astype(jaxprs.result_of(site.eqn).dtype)
        self._warn(w, f"is in a {site.eqn.primitive.name}")
        return Multiply().product(site, x, w)

    def note(self, event: Event, w: Weight, eqn: jaxprs.Equation) -> None:
        gives_matrix = any(getattr(y, "ndim", 0) > 1 for y in jaxprs.results_of(eqn))
        if event == "lost" and gives_matrix and not w.is_lookup:
            self._warn(w, f"is changed by {eqn.primitive.name} before any product from there")

    def _warn(self, w: Weight, reason: str) -> None:
        if paths := [repr(self.paths[leaf]) for leaf in w.leaves if leaf in self.paths]:
            warnings.warn(f"with_recipe keeps floats where {listed(paths)} {reason}", stacklevel=2)


def _is_plain_ragged_dot(site: Site, x: jax.Array, w: Weight) -> bool:
    if not isinstance(site.op, FloatOp) or len(site.op.other_operands) != 1:
        return False
    numbers = site.eqn.params["ragged_dot_dimension_numbers"]
    axes = x.ndim, w.value.ndim, site.contracted, site.batch, *numbers.lhs_ragged_dimensions
    return axes == (2, 3, (1,), (0,), 0) and site.eqn.params.get("group_offset") is None
