"""`with_recipe`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxq._formats.format import Format, without_rotation
from jaxq._interpreter import jaxprs
from jaxq._interpreter.call import open_call, qarrays_of, run_call
from jaxq._interpreter.equations import Scope, evaluate
from jaxq._interpreter.primitives import with_traced_shardings
from jaxq._interpreter.replay import JITS, inline_jit, ragged_dot
from jaxq._interpreter.sites import Event, FloatOp, Handler, Multiply, Phase, Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight, is_weight
from jaxq._kernels.operations import Conv, Dot
from jaxq._models.leaf_plan import LeafPlan, plan_leaves
from jaxq._numerics.meshes import in_current_mesh
from jaxq._qarray.qarray import as_floats, is_cache, is_qarray
from jaxq._training.product import (
    trained_convolution,
    trained_experts,
    trained_product,
)
from jaxq._training.recipe import Recipe, has_backward, is_stochastic
from jaxq._trees.paths import Leaf, flatten, listed
from jaxq._trees.rules import Rule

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
    does any product of two activations. The forward pass is that of `with_qarrays` on what
    `quantize_tree` makes of the weights. QArrays among the arguments are frozen weights, whose
    activations and gradients are rounded too. A warning names a weight that cannot be narrow.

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
    if isinstance(rule := recipe.forward_input, Rule):
        unrotated = without_rotation(Format.parse(rule.format or ""))
        recipe = dataclasses.replace(
            recipe, forward_input=dataclasses.replace(rule, format=unrotated)
        )
    rules = [
        Rule(pattern, None) for pattern in ([exclude] if isinstance(exclude, str) else exclude)
    ]

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = open_call(fn, args, kwargs)
        handler, (start, leaves) = _Train(recipe, key), _parameters_of(call)
        # Those of QArrays, which `run_call` numbers, are never negative.
        floats = {start + i: ~_first(leaves, i) for i, leaf in enumerate(leaves) if _is_float(leaf)}

        def prepare(survey: Callable[[], dict[int, Findings]]) -> Handler:
            followed = {~i: leaf for i, leaf in enumerate(leaves) if not is_qarray(leaf.value)}
            followed |= dict(enumerate(qarrays_of(call)))
            handler.steps = _steps(followed, rules, survey(), recipe.forward_weight)
            return handler

        result = run_call(call, prepare, floats=floats)
        if not handler.met:
            raise ValueError(
                "no weight reaches a matmul, so the recipe would do nothing; fn must run the model "
                "on the parameters that are its first argument"
            )
        return result

    return wrapped


def _parameters_of(call: Any) -> tuple[int, list[Leaf]]:
    """Those of a module that is called, or else of the first argument, and where they start."""
    fn, args, _ = call
    start = 0
    for tree in (fn, *args[:2]):  # a Linen method's object holds no arrays
        leaves = flatten(tree)[0]
        if any(leaf.is_array for leaf in leaves):
            return start, leaves
        start += len(leaves)
    raise ValueError("with_recipe found no parameters; pass them as fn's first argument")


def _is_float(leaf: Leaf) -> bool:
    is_array = leaf.is_array and not is_qarray(leaf.value)
    return is_array and leaf.value.ndim > 1 and jnp.issubdtype(leaf.value.dtype, jnp.floating)


def _first(leaves: Sequence[Leaf], i: int) -> int:
    return i if (shares := leaves[i].shares) is None else shares


def _steps(
    leaves: dict[int, Leaf], exclude: Sequence[Rule], findings: dict[int, Findings], rule: Any
) -> dict[int, LeafPlan]:
    """By leaf, for the weights that `quantize_tree` would take, and for frozen ones."""
    places = {number: place for place, number in enumerate(leaves)}
    flat = [
        dataclasses.replace(
            x, shares=None if x.shares is None else places[x.shares if i >= 0 else ~x.shares]
        )
        for i, x in leaves.items()
    ]
    # Any bare format takes the weights.
    steps = plan_leaves(flat, [*exclude, "int8"], {places[i]: findings[i] for i in leaves})
    taken = {
        i: step
        for i, step in zip(leaves, steps, strict=True)
        if not is_cache(step.leaf.value) and (step.format or (i >= 0 and step.rule is None))
    }
    return {i: dataclasses.replace(s, rule=rule if i < 0 else None) for i, s in taken.items()}


@dataclasses.dataclass(eq=False)
class _Train(Handler):
    """`steps` has the weights that the recipe applies to, by leaf."""

    recipe: Recipe
    key: jax.Array | None
    steps: dict[int, LeafPlan] = dataclasses.field(default_factory=dict)
    met: bool = False

    def rule(self, eqn: jaxprs.Equation) -> Callable[..., Any] | None:
        if eqn.primitive.name in JITS:  # the key may be a tracer, so nothing is cached by it
            return inline_jit
        return _ragged_dot if eqn.primitive.name == "ragged_dot_general" else None

    def entered(self, leaf: int, value: Any) -> Any:
        if leaf not in self.steps:
            return Weight.of(leaf, value) if is_qarray(value) else value
        if not self.steps[leaf].quantizes:
            return Weight.of(leaf, value)
        key = None if self.key is None else jax.random.fold_in(self.key, ~leaf)
        served = Weight.of(leaf, self.steps[leaf].apply(key))
        return dataclasses.replace(served, master=jnp.asarray(value))

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        if not all(leaf in self.steps for leaf in w.leaves):
            return (
                _on_floats(site, x, w) if w.master is not None else Multiply().product(site, x, w)
            )
        if site.phase is not Phase.FORWARD:
            raise ValueError(
                "the function given to with_recipe differentiates the model, which hides the "
                "backward products; call jax.grad outside with_recipe"
            )
        self.met, x, op = True, as_floats(x), site.op
        if not x.size or not w.value.size or not jnp.issubdtype(x.dtype, jnp.floating):
            return _on_floats(site, x, w)
        key = None if self.key is None else in_current_mesh(self.key)
        if isinstance(op, Dot):
            return trained_product(self.recipe, site, x, w, key)
        if isinstance(op, Conv):
            if has_backward(self.recipe):
                self._warn(w, "is in a convolution's backward pass")
            return trained_convolution(self.recipe, op, x, w, key)
        if _is_plain_ragged_dot(site, x, w):
            run = functools.partial(trained_experts, self.recipe, site)
            y = with_traced_shardings(run, site.eqn, (x, w, key, *op.other_operands))
            return y.astype(jaxprs.result_of(site.eqn).dtype)
        self._warn(w, f"is in a {site.eqn.primitive.name}")
        return _on_floats(site, x, w)

    def note(self, event: Event, w: Weight, eqn: jaxprs.Equation) -> None:
        gives_matrix = any(getattr(y, "ndim", 0) > 1 for y in jaxprs.results_of(eqn))
        if event == "lost" and gives_matrix and not w.is_lookup:
            self._warn(w, f"is changed by {eqn.primitive.name} before any product from there")

    def _warn(self, w: Weight, reason: str) -> None:
        if paths := [repr(self.steps[leaf].leaf.path) for leaf in w.leaves if leaf in self.steps]:
            warnings.warn(
                f"with_recipe multiplies in floats where {listed(paths)} {reason}", stacklevel=2
            )


def _ragged_dot(eqn: jaxprs.Equation, scope: Scope, x: Any, w: Any, *others: Any) -> jax.Array:
    """Experts that are trained come to `product` together, and frozen ones a tile at a time."""
    is_frozen = is_weight(w) and w.is_packed and w.master is None
    return (ragged_dot if is_frozen else evaluate)(eqn, scope, x, w, *others)  # type: ignore[operator]


def _on_floats(site: Site, x: Any, w: Weight) -> jax.Array:
    return site.op.on_floats(as_floats(x), w.floats())


def _is_plain_ragged_dot(site: Site, x: jax.Array, w: Weight) -> bool:
    if not isinstance(site.op, FloatOp) or len(site.op.other_operands) != 1:
        return False
    numbers = site.eqn.params["ragged_dot_dimension_numbers"]
    axes = x.ndim, w.value.ndim, site.contracted, site.batch, *numbers.lhs_ragged_dimensions
    return axes == (2, 3, (1,), (0,), 0) and site.eqn.params.get("group_offset") is None
