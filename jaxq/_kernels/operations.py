"""The products of activations `x` with a weight `w`, and what a kernel for them provides."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxq._numerics.blocks import Shape
from jaxq._numerics.platforms import platform_named
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, as_floats, leaves_of
from jaxq._qarray.views import View

Axes = tuple[int, ...]
# form(x, q, axis) is x [rows, K] times the matrix q, whose `axis` is K.
Form = Callable[[jax.Array, QArray, int], jax.Array]


class Dimensions(NamedTuple):
    """As in `lax.dot_general`: the result has the batch axes, then `x`'s free axes, then `w`'s."""

    x_contracted: Axes
    w_contracted: Axes
    x_batch: Axes = ()
    w_batch: Axes = ()

    @classmethod
    def of(cls, numbers: lax.DotDimensionNumbers) -> "Dimensions":
        contracted, batch = numbers
        return cls(*map(tuple, (*contracted, *batch)))

    @property
    def numbers(self) -> tuple[tuple[Axes, Axes], tuple[Axes, Axes]]:
        return (self.x_contracted, self.w_contracted), (self.x_batch, self.w_batch)

    @property
    def swapped(self) -> "Dimensions":
        return Dimensions(self.w_contracted, self.x_contracted, self.w_batch, self.x_batch)

    def x_free(self, ndim: int) -> Axes:
        return tuple(a for a in range(ndim) if a not in self.x_contracted + self.x_batch)

    def w_free(self, ndim: int) -> Axes:
        return self.swapped.x_free(ndim)

    @property
    def x_inputs(self) -> Axes:
        """The contracted axes of `x`, in the order in which `w` stores its own."""
        return tuple(a for _, a in sorted(zip(self.w_contracted, self.x_contracted, strict=True)))

    def like_x(self, y: jax.Array, ndim: int) -> jax.Array:
        """From the axes of `w`, of which the free ones have length 1, to those of `x`."""
        shared = y.transpose(*self.w_batch, *self.w_contracted, *self.w_free(y.ndim))
        kept, free = self.x_batch + self.x_contracted, self.x_free(ndim)
        shared = shared.reshape(shared.shape[: len(kept)] + (1,) * len(free))
        return shared.transpose(np.argsort(kept + free))

    def labels(self, x_ndim: int, w_ndim: int) -> tuple[Axes, Axes, Axes]:
        """A label for each axis of `x`, `w` and the result, as in an einsum."""
        pairs = zip(self.w_contracted + self.w_batch, self.x_contracted + self.x_batch, strict=True)
        shared, free = dict(pairs), self.w_free(w_ndim)
        w = tuple(shared.get(a, x_ndim + a) for a in range(w_ndim))
        return tuple(range(x_ndim)), w, (*self.x_batch, *self.x_free(x_ndim), *(w[a] for a in free))

    def unswap(self, x_ndim: int, w_ndim: int) -> Axes:
        """The transposition from the result of the swapped product to the result of this one."""
        batch, x_free, w_free = len(self.x_batch), self.x_free(x_ndim), self.w_free(w_ndim)
        middle = batch + len(w_free)
        return (*range(batch), *range(middle, middle + len(x_free)), *range(batch, middle))


class Dot(NamedTuple):
    """A `dot_general`. `Conv` has the same methods."""

    dims: Dimensions
    precision: Any
    dtype: np.dtype

    def result_shape(self, x: Shape, w: Shape) -> Shape:
        rows = self.dims.x_batch + self.dims.x_free(len(x))
        return (*(x[a] for a in rows), *(w[a] for a in self.dims.w_free(len(w))))

    def input_axis(self, axis: int) -> int | None:
        """The axis of `x` that this axis of `w` is contracted with, if it is."""
        return dict(zip(self.dims.w_contracted, self.dims.x_contracted, strict=True)).get(axis)

    def result_axis(self, axis: int, ndim: int) -> int | None:
        """The negative axis of the result that this axis of `w` becomes, if it is free."""
        free = self.dims.w_free(ndim)
        return free.index(axis) - len(free) if axis in free else None

    def on_input_axes(self, y: jax.Array, ndim: int) -> jax.Array | None:
        """`y` on the axes of `x` rather than those of `w`, or None if it varies by output."""
        varies_by_output = any(y.shape[a] != 1 for a in self.dims.w_free(y.ndim))
        return None if varies_by_output else self.dims.like_x(y, ndim)

    def on_floats(self, x: jax.Array, w: jax.Array) -> jax.Array:
        common = jnp.promote_types(x.dtype, w.dtype)
        x, w = x.astype(common), w.astype(common)
        return lax.dot_general(x, w, self.dims.numbers, self.precision, self.dtype)

    def on_factors(self, left: jax.Array, right: jax.Array) -> Callable[[Any], jax.Array]:
        """The product with the weight `(left * right).sum(-1)`, shaped to broadcast."""

        def product(x: jax.Array) -> jax.Array:
            x_labels, w_labels, result = self.dims.labels(x.ndim, left.ndim - 1)
            operands: list[Any] = [x.astype(jnp.promote_types(x.dtype, left.dtype)), x_labels]
            for factor in left, right:
                ones = [a for a in range(len(w_labels)) if factor.shape[a] == 1]
                labels = [label for a, label in enumerate(w_labels) if a not in ones]
                operands += [factor.squeeze(ones), (*labels, x.ndim + left.ndim)]
            varied = [label for label in result if any(label in each for each in operands[1::2])]
            y = jnp.einsum(*operands, varied, precision=self.precision)
            return jnp.expand_dims(y, [a for a, label in enumerate(result) if label not in varied])

        return product


def resolved_precision(precision: lax.PrecisionLike) -> Any:
    """In the form that a jaxpr holds, with `jax.default_matmul_precision` applied."""
    hashable: Any = tuple(precision) if isinstance(precision, list) else precision
    return _resolved(hashable, jax.default_matmul_precision.value)


@functools.cache
def _resolved(precision: lax.PrecisionLike, _: str | None) -> Any:
    x = jax.ShapeDtypeStruct((1,), jnp.float32)
    return (
        jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(x).eqns[0].params["precision"]
    )


class Conv(NamedTuple):
    """A convolution. `params` are the items of a `conv_general_dilated` equation's parameters."""

    params: tuple[tuple[str, Any], ...]
    dtype: np.dtype

    @property
    def numbers(self) -> lax.ConvDimensionNumbers:
        return dict(self.params)["dimension_numbers"]

    @property
    def precision(self) -> Any:
        return dict(self.params)["precision"]

    @property
    def groups(self) -> int:
        return dict(self.params)["feature_group_count"]

    @property
    def is_transposed(self) -> bool:
        """Whether it puts zeros between its inputs."""
        return max(dict(self.params)["lhs_dilation"], default=1) > 1

    def result_shape(self, x: Shape, w: Shape) -> Shape:
        operands = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in (x, w))
        return jax.eval_shape(self.on_floats, *operands).shape

    def input_axis(self, axis: int) -> int | None:
        return self.numbers.lhs_spec[1] if axis == self.numbers.rhs_spec[1] else None

    def result_axis(self, axis: int, ndim: int) -> int | None:
        return self.numbers.out_spec[1] - ndim if axis == self.numbers.rhs_spec[0] else None

    def on_input_axes(self, y: jax.Array, ndim: int) -> jax.Array | None:
        if self.groups > 1 or y.size != y.shape[self.numbers.rhs_spec[1]]:
            return None
        return y.reshape([-1 if a == self.numbers.lhs_spec[1] else 1 for a in range(ndim)])

    def on_floats(self, x: jax.Array, w: jax.Array) -> jax.Array:
        params = dict(self.params)
        if x.dtype.itemsize > np.dtype(self.dtype).itemsize:  # a transform widened it
            params["preferred_element_type"] = None
        return lax.conv_general_dilated_p.bind(x, w.astype(x.dtype), **params)

    def on_factors(self, left: jax.Array, right: jax.Array) -> Callable[[Any], jax.Array] | None:
        return None

    def as_dot(self, w: Shape) -> tuple[Dot, Callable[[jax.Array], jax.Array]] | None:
        """If it is pointwise and keeps every position: the dot, and what to do to its result."""
        params, (lhs, rhs, out) = dict(self.params), self.numbers
        steps = *params["window_strides"], *params["lhs_dilation"], *(w[a] for a in rhs[2:])
        if {self.groups, *steps} != {1} or any(map(any, params["padding"])):
            return None
        roles = [role for _, role in sorted(zip(lhs, range(len(w)), strict=True)) if role != 1]
        order = np.argsort([out[role] for role in (*roles, 1)])
        dot = Dot(Dimensions((lhs[1],), (rhs[1],)), self.precision, self.dtype)
        return dot, lambda y: y.reshape(*y.shape[: len(roles)], w[rhs[0]]).transpose(order)


class Siblings(NamedTuple):
    """The other weights that the same activations meet, as key and value are to query.

    A kernel may multiply by them all in one call, and take its own result. The products of the
    others then make that very call, and XLA keeps one. They have no derivative and may be dropped.
    """

    before: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()

    def map(self, fn: Callable[[Any], Any]) -> "Siblings":
        return Siblings(tuple(map(fn, self.before)), tuple(map(fn, self.after)))

    def if_all(self, test: Callable[[Any], bool]) -> "Siblings":
        """All or none, so that each of them finds the same."""
        return self if all(map(test, self.before + self.after)) else Siblings()


ALONE = Siblings()


class Problem(NamedTuple):
    """All that the choice of a kernel depends on.

    Attributes:
        op: The product.
        x: The abstract activations: floats, or a QArray if they are quantized too.
        w: The abstract weight. It has no transforms.
        platform: What it is being lowered for, or None while it is only traced.
        partitioned: Whether XLA will spread it over devices. It is False for one device's shard.
        exported: Whether it is going into a `jax.export` artifact.
        view: For `run` only: where the weight lies in a stack, if it was taken from one.
        unrounded: For `run` only: the floats of which `x` is `quantize` with default options, if
            it is. XLA removes whichever of the two a kernel does not read.
        siblings: For `run` only: each is a weight that the same kernel takes, and its view.
        tiling: For `run` only: one of the kernel's `tilings`, or None for the first.
    """

    op: Any
    x: Any
    w: QArray
    platform: str | None = None
    partitioned: bool = False
    exported: bool = False
    view: View | None = None
    unrounded: jax.Array | None = None
    siblings: Siblings = ALONE
    tiling: Any = None

    @property
    def is_precise(self) -> bool:
        """Whether the product asks for more than an accelerator's default precision."""
        asked = jax.tree.leaves(self.op.precision)
        return any(p not in (None, lax.Precision.DEFAULT) for p in asked)

    @property
    def on_accelerator(self) -> bool:
        return self.platform not in ("cpu", None)

    def has_dtypes(self, *dtypes: DTypeLike) -> bool:
        return platform_named(self.platform).has(*dtypes)

    @property
    def weight_dtype(self) -> np.dtype:
        """What to decode to."""
        return self._narrowed(self.w.dtype)

    @property
    def operand_dtype(self) -> np.dtype:
        """What to multiply floats in."""
        return jnp.promote_types(self._narrowed(self.x.dtype), self.weight_dtype)

    def _narrowed(self, dtype: np.dtype) -> np.dtype:
        """In a bfloat16 model, float32 becomes bfloat16, which an accelerator is far faster in."""
        narrows = dtype == jnp.float32 and jnp.bfloat16 in (self.x.dtype, self.op.dtype)
        is_fast = narrows and self.on_accelerator and not self.is_precise
        return np.dtype(jnp.bfloat16) if is_fast else dtype

    @property
    def rounds_weight(self) -> bool:
        """Whether `x` is precise enough to show that the weight dequantizes to a 16-bit float."""
        return jnp.finfo(self.w.dtype).nmant < min(jnp.finfo(self.x.dtype).nmant, 23)

    @property
    def why_not_local(self) -> str | None:
        """Why a kernel that loops over one device's arrays cannot serve, if it cannot."""
        if self.partitioned:
            return why_not_by_shard(self.platform)
        if any(map(jax.export.is_symbolic_dim, self.x.shape + self.w.shape)):
            return "it needs concrete shapes"
        return None


def why_not_by_shard(platform: str | None) -> str:
    otherwise = ", or none" * platform_named(platform).custom_partitioning
    return f"it cannot be cut into shards here; make every mesh axis manual in shard_map{otherwise}"


class Kernel(NamedTuple):
    """One way to compute a product.

    Attributes:
        name: For errors, profiles and tests.
        implementations: The values of `implementation=` that may take it.
        platforms: Where it runs, or None for everywhere.
        leaves: The side leaves that it reads, or None for any. It is never given a QArray that
            has another.
        why_not: The reason that it cannot solve a problem, or None if it can. It is never
            asked about an empty product.
        run: `run(problem, x, w)`. The result may be wider than the problem's dtype.
        op: The kind of product that it computes.
        quantized_input: Whether it needs `x` as a QArray. Other kernels are given floats.
        tilings: The named tuples that `autotune` may try as a problem's `tiling`.
    """

    name: str
    implementations: tuple[str | None, ...]
    platforms: tuple[str, ...] | None
    leaves: Collection[str] | None
    why_not: Callable[[Problem], str | None]
    run: Callable[[Problem, Any, QArray], jax.Array]
    op: type | tuple[type, ...] = Dot
    quantized_input: bool = False
    tilings: Callable[[Problem], Sequence[Any]] = lambda _: [None]

    def takes(self, problem: Problem) -> bool:
        has_input = isinstance(problem.x, QArray) or not self.quantized_input
        return has_input and isinstance(problem.op, self.op)

    def solve(self, problem: Problem, x: Any, w: QArray) -> jax.Array:
        with jax.named_scope(self.name):
            return self.run(problem, x if self.quantized_input else as_floats(x), w)

    def tiled(self, tiling: Any) -> "Kernel":
        return self._replace(
            run=lambda problem, *args: self.run(problem._replace(tiling=tiling), *args)
        )


def contracted_axis(q: QArray, dims: Dimensions) -> int:
    """Which axis of the matrix is K. It is 0 if the contracted axes all precede the free ones."""
    order = [*sorted(dims.w_contracted), *dims.w_free(q.ndim)]
    return int(order != sorted(order))


def row_count(x: jax.Array, dims: Dimensions) -> int:
    return math.prod(x.shape[a] for a in dims.x_free(x.ndim))


def keeps_axis_order(q: QArray, dims: Dimensions) -> bool:
    """Whether `as_stack` only reshapes."""
    order = [a for group in _axis_groups(q, dims) for a in group]
    return order == sorted(order)


def _axis_groups(q: QArray, dims: Dimensions) -> tuple[Axes, Axes, Axes]:
    contracted, free = tuple(sorted(dims.w_contracted)), dims.w_free(q.ndim)
    rows, columns = (contracted, free) if contracted_axis(q, dims) == 0 else (free, contracted)
    return dims.w_batch, rows, columns


def as_stack(q: QArray, dims: Dimensions) -> tuple[QArray | None, int]:
    """`q` as [*batch, K, N] or [*batch, N, K], and which of its last two axes is K.

    The stack is None if flattening the axes would break the blocks.
    """
    axis, (_, rows, columns) = contracted_axis(q, dims), _axis_groups(q, dims)
    if not keeps_axis_order(q, dims):
        q = q.transpose(*dims.w_batch, *rows, *columns)
    batch, middle = len(dims.w_batch), len(dims.w_batch) + len(rows)
    shape = (*q.shape[:batch], math.prod(q.shape[batch:middle]), math.prod(q.shape[middle:]))
    stack = q if shape == q.shape else structure.reshape(q, shape)
    return stack and structure.split_blocks(stack, range(batch)), axis


def abstract_stack(q: QArray, dims: Dimensions) -> tuple[QArray | None, int]:
    """`as_stack` for an abstract `q`."""
    stack = jax.eval_shape(lambda q: as_stack(q, dims)[0], q)
    return stack, contracted_axis(q, dims)


def why_not_one_table(stack: QArray) -> str | None:
    table = leaves_of(stack).table
    if table is not None and table.shape[-3:-1] != (1, 1):
        return "parts of a matrix have tables of their own"
    return None


def as_matrices(form: Form, x: jax.Array, q: QArray, dims: Dimensions) -> jax.Array:
    """Computes any dot with `form`, which gets the batch axes in front of both operands."""
    stack, axis = as_stack(q, dims)
    assert stack is not None
    x_free, w_free = dims.x_free(x.ndim), dims.w_free(q.ndim)
    batch, free = stack.shape[:-2], [x.shape[a] for a in x_free]
    rows = x.transpose(*dims.x_batch, *x_free, *dims.x_inputs)
    y = form(rows.reshape(*batch, math.prod(free), stack.shape[axis - 2]), stack, axis)
    return y.reshape(*batch, *free, *(q.shape[a] for a in w_free))
