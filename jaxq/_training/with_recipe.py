"""`with_recipe`: each product runs as it will be served, and has the recipe's backward pass."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxq import _jax_internals as internals
from jaxq._interpreter import ragged
from jaxq._interpreter.call import open_call, qarrays_of, run_call
from jaxq._interpreter.equations import Scope, evaluate
from jaxq._interpreter.primitives import with_traced_shardings
from jaxq._interpreter.replay import inline_jit, ragged_dot
from jaxq._interpreter.sites import Event, FloatOp, Handler, Multiply, Phase, Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight, is_weight
from jaxq._jax_internals import JITS
from jaxq._kernels.low_precision import is_one_float8_dot
from jaxq._kernels.operations import Conv, Dimensions, Dot
from jaxq._models.activations import fake_quantize_inputs, quantize_inputs
from jaxq._models.leaf_plan import LeafPlan, plan_leaves
from jaxq._numerics.meshes import in_current_mesh
from jaxq._ops.matmul import as_multiplied, product_of
from jaxq._ops.quantize import straight_through
from jaxq._qarray import structure
from jaxq._qarray.qarray import (
    as_floats,
    is_cache,
    is_qarray,
    needs_arithmetic,
    rounded_once,
    transforms_of,
    with_dtype,
)
from jaxq._training.recipe import (
    Recipe,
    has_backward,
    input_rule,
    is_stochastic,
    noise_key,
    quantize_backward,
)
from jaxq._trees.paths import Leaf, flatten, listed
from jaxq._trees.rules import Rule

P = ParamSpec("P")
Result = TypeVar("Result")

_RESIDUAL = "jaxq.residual"
_MIN_TILE_ROWS = 128  # the longest block of any preset
_BATCHED = Dimensions((2,), (1,), (0,), (0,))  # [B, T, K] times [B, K, N]


def with_recipe(
    fn: Callable[P, Result],
    recipe: Recipe | str,
    *,
    key: jax.Array | None = None,
    exclude: Sequence[str] | str = (),
) -> Callable[P, Result]:
    """Runs a model's matmuls in low precision, in both passes, over float master weights.

    Differentiate the result as you would `fn`. Embeddings, biases and norms stay in floats, and so
    does any product of two activations. The forward pass is that of `with_qarrays` on what
    `quantize_tree` makes of the weights. QArrays among the arguments are frozen weights, whose
    activations and gradients are rounded too. A warning names a weight that stays in floats.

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
    patterns = [exclude] if isinstance(exclude, str) else exclude
    rules = [Rule(pattern, None) for pattern in patterns]

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = open_call(fn, args, kwargs)
        handler, (start, leaves) = _Train(recipe, key), _parameters_of(call)
        # `run_call` numbers QArrays from 0, so float leaves get negative numbers.
        floats = {
            start + i: ~(i if leaf.shares is None else leaf.shares)
            for i, leaf in enumerate(leaves)
            if _is_float_matrix(leaf)
        }

        def prepare(survey: Callable[[], dict[int, Findings]], _: Any) -> Handler:
            numbered = {~i: leaf for i, leaf in enumerate(leaves) if not is_qarray(leaf.value)}
            numbered |= dict(enumerate(qarrays_of(call)))
            handler.plans = _plans(numbered, rules, survey(), recipe.forward_weight)
            return handler

        result = run_call(call, prepare, floats=floats)
        if not handler.has_product:
            raise ValueError(
                "no weight reaches a matmul, so the recipe would do nothing; fn must run the model "
                "on the parameters that are its first argument"
            )
        return result

    return wrapped


def _parameters_of(call: Any) -> tuple[int, list[Leaf]]:
    """The offset and the leaves of the module that is called, or else of the first argument."""
    fn, args, _ = call
    start = 0
    for tree in (fn, *args[:2]):  # a Linen method's object holds no arrays
        leaves = flatten(tree)[0]
        if any(leaf.is_array for leaf in leaves):
            return start, leaves
        start += len(leaves)
    raise ValueError("with_recipe found no parameters; pass them as fn's first argument")


def _is_float_matrix(leaf: Leaf) -> bool:
    is_array = leaf.is_array and not is_qarray(leaf.value)
    return is_array and leaf.value.ndim > 1 and jnp.issubdtype(leaf.value.dtype, jnp.floating)


def _plans(
    leaves: dict[int, Leaf], exclude: Sequence[Rule], findings: dict[int, Findings], rule: Any
) -> dict[int, LeafPlan]:
    """By number, for the weights that `quantize_tree` would take, and for frozen QArrays."""
    places = {number: place for place, number in enumerate(leaves)}
    flat = [
        dataclasses.replace(
            x, shares=None if x.shares is None else places[x.shares if i >= 0 else ~x.shares]
        )
        for i, x in leaves.items()
    ]
    # The format is a stand-in: any bare one picks the same leaves.
    plans = plan_leaves(flat, [*exclude, "int8"], {places[i]: findings[i] for i in leaves})
    taken = {
        i: plan
        for i, plan in zip(leaves, plans, strict=True)
        if not is_cache(plan.leaf.value) and (plan.format or (i >= 0 and plan.rule is None))
    }
    return {i: dataclasses.replace(p, rule=rule if i < 0 else None) for i, p in taken.items()}


@dataclasses.dataclass(eq=False)
class _Train(Handler):
    """`plans` has the weights that the recipe applies to, by leaf."""

    recipe: Recipe
    key: jax.Array | None
    plans: dict[int, LeafPlan] = dataclasses.field(default_factory=dict)
    has_product: bool = False

    def rule(self, eqn: internals.Equation) -> Callable[..., Any] | None:
        if eqn.primitive.name in JITS:  # the key may be a tracer, so nothing is cached by it
            return inline_jit
        return _ragged_dot if eqn.primitive.name == "ragged_dot_general" else None

    def entered(self, leaf: int, value: Any) -> Any:
        if leaf not in self.plans:
            return Weight.of(leaf, value) if is_qarray(value) else value
        if not self.plans[leaf].quantizes:
            return Weight.of(leaf, value)
        key = None if self.key is None else jax.random.fold_in(self.key, ~leaf)
        served = Weight.of(leaf, self.plans[leaf].apply(key))
        return dataclasses.replace(served, master=jnp.asarray(value))

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        if not all(leaf in self.plans for leaf in w.leaves):
            return Multiply().product(site, x, w) if w.master is None else _on_floats(site, x, w)
        if site.phase is not Phase.FORWARD:
            raise ValueError(
                "the function given to with_recipe differentiates the model, which hides the "
                "backward products; call jax.grad outside with_recipe"
            )
        self.has_product, x, op = True, as_floats(x), site.op
        if not x.size or not w.value.size or not jnp.issubdtype(x.dtype, jnp.floating):
            return _on_floats(site, x, w)
        key = None if self.key is None else in_current_mesh(self.key)
        if isinstance(op, Dot):
            return _dot(self.recipe, site, x, w, key)
        if isinstance(op, Conv):
            if has_backward(self.recipe):
                self._warn(w, "is in a convolution's backward pass")
            return _convolution(self.recipe, op, x, w, key)
        if _is_plain_ragged_dot(site, x, w):
            run = functools.partial(_experts, self.recipe, site)
            y = with_traced_shardings(run, site.eqn, (x, w, key, *op.other_operands))
            return y.astype(internals.result_of(site.eqn).dtype)
        self._warn(w, f"is in a {site.eqn.primitive.name}")
        return _on_floats(site, x, w)

    def note(self, event: Event, w: Weight, eqn: internals.Equation) -> None:
        gives_matrix = any(getattr(y, "ndim", 0) > 1 for y in internals.results_of(eqn))
        if event == "lost" and gives_matrix and not w.is_lookup:
            self._warn(w, f"is changed by {eqn.primitive.name} before any product from there")

    def _warn(self, w: Weight, reason: str) -> None:
        if paths := [repr(self.plans[leaf].leaf.path) for leaf in w.leaves if leaf in self.plans]:
            warnings.warn(
                f"with_recipe multiplies in floats where {listed(paths)} {reason}", stacklevel=2
            )


def _ragged_dot(eqn: internals.Equation, scope: Scope, x: Any, w: Any, *others: Any) -> jax.Array:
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


def _dot(
    recipe: Recipe, site: Site, x: jax.Array, w: Weight, key: Any, experts: Any = None
) -> jax.Array:
    """`experts` has the index of the matrix for each tile of `x`, if they do not simply pair up."""
    x, w = _move_transforms(site.op, x, w)
    master, dims = w.floats() if w.master is None else w.master, site.op.dims
    served, (inputs, w) = site, lax.stop_gradient((x, dataclasses.replace(w, master=None)))
    if rule := input_rule(recipe):
        served, inputs = quantize_inputs(site, inputs, rule, key=noise_key(inputs, rule, key))
    chosen = w if experts is None else w.holding(_take_experts(w.value, experts))
    y = Multiply().product(served, inputs, chosen)

    def as_rows(x: Any, dims: Dimensions) -> Any:
        return _as_matrices(x, dims.x_batch, dims.x_free(x.ndim), dims.x_contracted)

    def as_columns(w: Any) -> Any:
        return _as_matrices(w, dims.w_batch, dims.w_contracted, dims.w_free(w.ndim))

    floats = as_rows(x, dims), as_columns(master)
    rounded = as_rows(inputs, served.op.dims), as_columns(rounded_once(w.value))
    identity = _with_backward(recipe, site.op.precision, floats)
    flat = identity(y.reshape(*floats[0].shape[:2], -1), floats, rounded, key, experts)
    return flat.reshape(y.shape)


def _experts(recipe: Recipe, site: Site, x: Any, w: Weight, key: Any, sizes: Any) -> jax.Array:
    """`lax.ragged_dot`, in tiles of one expert's rows, so that no block spans two experts."""
    count = w.value.shape[0]
    size = ragged.tile_size(len(x), count)  # as it is served
    if recipe.wgrad_input or recipe.wgrad_gradient:
        size = max(len(x) // count // _MIN_TILE_ROWS, 1) * _MIN_TILE_ROWS
    experts, rows = ragged.tiles_of(len(x), sizes.astype(jnp.int32), size)
    op = Dot(_BATCHED, site.eqn.params["precision"], jnp.promote_types(x.dtype, jnp.float32))
    site, tiles = site._replace(op=op), ragged.into_tiles(x, rows)
    y = _dot(recipe, site, tiles, w, key, jnp.minimum(experts, count - 1))
    return ragged.out_of_tiles(y, rows, len(x))


def _convolution(recipe: Recipe, op: Conv, x: jax.Array, w: Weight, key: Any) -> jax.Array:
    """On the floats that the served operands stand for, with straight-through gradients."""
    if rule := input_rule(recipe):
        x, w = _move_transforms(op, x, w)
        x = straight_through(x, fake_quantize_inputs(op, x, rule, key=noise_key(x, rule, key)))
    return op.on_floats(x, w.floats()).astype(op.dtype)


def _move_transforms(op: Dot | Conv, x: jax.Array, w: Weight) -> tuple[jax.Array, Weight]:
    """Moves the weight's transforms onto `x`, and undoes them on the master weight."""
    (x, stored), master = as_multiplied(op, x, w.value), w.master
    for transform in transforms_of(w.value):
        if master is not None and transform not in transforms_of(stored):
            master = transform.apply(master)  # what a format asks for is its own inverse
    return x, dataclasses.replace(w, value=stored, master=master)


def _take_experts(w: Any, experts: jax.Array) -> Any:
    w = structure.split_blocks(w, [0]) if is_qarray(w) else w
    return jax.tree.map(lambda leaf: leaf[experts], w)


def _with_backward(recipe: Recipe, precision: Any, floats: Any) -> Callable[..., jax.Array]:
    """The identity on `y` [B, T, N], with the recipe's gradients for X [B, T, K] and W [B, K, N].

    Its other arguments are X and W as `floats`, and as the forward product rounded them.
    """
    x_dtype, w_dtype = (each.dtype for each in floats)

    def forward(y: jax.Array, floats: Any, rounded: Any, key: Any, experts: Any) -> Any:
        """The residuals are quantized here, so that the floats need not be kept."""
        (x, w), (inputs, weight) = floats, rounded
        if recipe.dgrad_weight:
            weight = quantize_backward(recipe, "dgrad_weight", w, 2, key)
        if recipe.wgrad_input:
            inputs = quantize_backward(recipe, "wgrad_input", x, 1, key)
        kept = jax.tree.map(lambda leaf: checkpoint_name(leaf, _RESIDUAL), (inputs, weight))
        return y, (*kept, key, experts)

    def backward(residuals: Any, g: jax.Array) -> tuple[Any, ...]:
        inputs, weight, key, experts = residuals
        g = g.astype(jnp.promote_types(g.dtype, jnp.float32))
        for_x = quantize_backward(recipe, "dgrad_gradient", g, 2, key)
        for_w = quantize_backward(recipe, "wgrad_gradient", g, 1, key)
        chosen = weight if experts is None else _take_experts(weight, experts)
        dx = _multiply(for_x, chosen.transpose(0, 2, 1), precision, x_dtype)
        dw = _multiply(inputs.transpose(0, 2, 1), for_w, precision, w_dtype)
        if experts is not None:
            tiles = dw.astype(g.dtype)
            dw = jax.ops.segment_sum(tiles, experts, weight.shape[0], indices_are_sorted=True)
        return None, (dx.astype(x_dtype), dw.astype(w_dtype)), None, None, None

    identity = jax.custom_vjp(lambda y, floats, rounded, key, experts: y)
    identity.defvjp(forward, backward)
    return identity


def _multiply(a: Any, b: Any, precision: Any, dtype: np.dtype) -> jax.Array:
    """A bfloat16 result lets an accelerator multiply in bfloat16 too."""
    if not is_qarray(a) and not is_qarray(b):
        return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)
    if is_qarray(a) and is_qarray(b) and is_one_float8_dot(a, b, _BATCHED):
        precision = lax.Precision.HIGHEST  # gradients need full accumulation, as in Flax
    wide = jnp.promote_types(a.dtype, b.dtype)
    return product_of(a, b, precision, dtype if dtype == jnp.bfloat16 else wide)


def _as_matrices(x: Any, *groups: tuple[int, ...]) -> Any:
    """With each group of axes merged into one. A QArray stays packed if its blocks allow."""
    shape = tuple(math.prod(x.shape[a] for a in group) for group in groups)
    x = x.transpose(sum(groups, ()))
    q = is_qarray(x) and not needs_arithmetic(x) and structure.reshape(x, shape)
    return with_dtype(q, jnp.float32) if q else as_floats(x).reshape(shape)
