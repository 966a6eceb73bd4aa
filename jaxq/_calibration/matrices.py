"""Any product as activations [B, rows, K] times a stack of weight matrices [B, K, N]."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._interpreter.sites import Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight, index_label, leaf_label
from jaxq._kernels.operations import Conv
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import replicated
from jaxq._trees.paths import Leaf, listed

Labels = dict[str, jax.Array]


class Matrices(NamedTuple):
    """A weight seen as [B, K, N]. Each matrix has inputs, and so a Hessian, of its own.

    Attributes:
        shape: The weight's shape.
        inputs: Its contracted axes, which make K.
        stack: The axes that make B, such as layers or experts.
        groups: For a grouped convolution, the axis of its outputs and the number of groups. Each
            group is a matrix too.
    """

    shape: Shape
    inputs: Shape
    stack: Shape
    groups: tuple[int, int] | None = None

    @classmethod
    def at(cls, site: Site, w: Weight) -> "Matrices":
        return cls(w.value.shape, site.contracted, site.batch)

    @property
    def outputs(self) -> Shape:
        return tuple(a for a in range(len(self.shape)) if a not in self.inputs + self.stack)

    @property
    def stack_shape(self) -> Shape:
        return (*(self.shape[a] for a in self.stack), *(self.groups or ())[1:])

    @property
    def sizes(self) -> Shape:
        """B, K and N."""
        split, axes = self._split_groups()
        return tuple(math.prod(split[a] for a in each) for each in axes)

    def flatten(self, w: jax.Array) -> jax.Array:
        split, axes = self._split_groups()
        return w.reshape(split).transpose(sum(axes, ())).reshape(self.sizes)

    def unflatten(self, matrices: jax.Array) -> jax.Array:
        """With N of 1, the result broadcasts against the weight."""
        split, axes = self._split_groups()
        order, is_column = sum(axes, ()), matrices.shape[-1] == 1
        w = matrices.reshape([1 if is_column and a in axes[2] else split[a] for a in order])
        w = w.transpose(np.argsort(order))
        return jnp.broadcast_to(w, split).reshape(self.shape) if self.groups else w

    def labels(self, leaf: int) -> dict[str, np.ndarray]:
        """For `Weight.labels`: the parameter, the matrix and the input of each entry."""
        matrix = index_label(self.shape, self.stack)
        if self.groups:
            axis, count = self.groups
            matrix = matrix * count + index_label(self.shape, [axis]) // (self.shape[axis] // count)
        inputs = index_label(self.shape, self.inputs)
        return {"leaf": leaf_label(leaf, len(self.shape)), "matrix": matrix, "input": inputs}

    def _split_groups(self) -> tuple[Shape, tuple[Shape, ...]]:
        """The shape with a new axis for any groups, and its axes that make B, K and N."""
        shape, axes = self.shape, (self.stack, self.inputs, self.outputs)
        if not self.groups:
            return shape, axes
        axis, count = self.groups
        stack, inputs, outputs = (tuple(a + (a >= axis) for a in each) for each in axes)
        split = *shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]
        return split, ((*stack, axis), inputs, outputs)


def matrices_by_leaf(
    findings: Mapping[int, Findings], leaves: Sequence[Leaf]
) -> dict[int, Matrices]:
    """For each leaf that reaches a product. Its inputs are the axes that the first contracts."""
    by_leaf, ambiguous = {}, []
    for i, found in sorted(findings.items()):
        if found.products and leaves[i].value.size:
            inputs, groups = found.products[0].contracted, found.products[0].groups
            uses = [use for use in found.products if set(use.contracted) <= set(inputs)]
            stack = tuple(sorted({a for use in uses for a in use.stack if a not in inputs}))
            groups = groups if groups and groups[0] not in inputs + stack else None
            by_leaf[i] = Matrices(tuple(leaves[i].value.shape), inputs, stack, groups)
            if len(uses) < len(found.products):
                ambiguous.append(repr(leaves[i].path))
    if ambiguous:
        warnings.warn(
            f"the model contracts different axes of {listed(ambiguous)} in different products, and "
            "GPTQ will fit only the first",
            stacklevel=3,
        )
    if by_leaf:
        return by_leaf
    changed = [
        f"{leaves[i].path!r} (by {', '.join(sorted(found.lost_at))})"
        for i, found in findings.items()
        if found.lost_at and leaves[i].value.ndim > 1
    ]
    raise ValueError(
        "no array of the tree reaches a matmul or a convolution"
        + (
            f" unchanged; the model first changes {listed(changed)}, so do that outside fn"
            if changed
            else "; fn(tree, batch) must run the model on the tree that it is given, not on one "
            "that it closes over"
        )
    )


def flat_labels(site: Site, w: Weight) -> Labels:
    """The weight's labels, as integers that broadcast to [B, K, N]. NaN becomes -1."""
    whole = Matrices.at(site, w)

    def flat(label: jax.Array) -> jax.Array:
        axes = whole.stack, whole.inputs, whole.outputs
        varying = [a for each in axes if any(label.shape[a] != 1 for a in each) for a in each]
        shape = tuple(n if a in varying else 1 for a, n in enumerate(whole.shape))
        label = whole._replace(shape=shape).flatten(jnp.broadcast_to(replicated(label), shape))
        if isinstance(site.op, Conv) and label.shape[2] != 1:
            label = label.reshape(label.shape[1], site.op.groups, -1).swapaxes(0, 1)
        return jnp.nan_to_num(label, nan=-1).astype(jnp.int32)

    return {name: flat(jnp.asarray(label)) for name, label in w.labels.items()}


class Part(NamedTuple):
    """A slice of a batch's rows, in fractions of them all."""

    start: float
    stop: float

    def of(self, rows: int) -> slice:
        return slice(math.ceil(rows * self.start), math.ceil(rows * self.stop))


ALL = Part(0, 1)


class AsRows(NamedTuple):
    """Turns a product's activations into [B, rows, K]. Equal ones make the same rows.

    Attributes:
        batch: The axes of a dot's activations that make B.
        contracted: Those that make K.
        conv: A convolution, whose rows are its patches (im2col), with a matrix for each group.
        patch: Its kernel's shape on the contracted axes.
    """

    batch: Shape = ()
    contracted: Shape = ()
    conv: Conv | None = None
    patch: Shape = ()

    @classmethod
    def at(cls, site: Site, w: Weight) -> "AsRows":
        if isinstance(site.op, Conv):
            return cls(conv=site.op, patch=tuple(w.value.shape[a] for a in site.contracted))
        return cls(site.op.dims.x_batch, site.op.dims.x_contracted)

    def __call__(self, x: jax.Array, padding: jax.Array | None = None) -> jax.Array:
        """Rows of `padding` become zeros. It broadcasts against `x`, or a convolution's result."""
        is_padding = False if padding is None else replicated(padding)
        if self.conv is None:
            free = [a for a in range(x.ndim) if a not in self.batch + self.contracted]
            axes = self.batch, free, self.contracted
            rows = jnp.where(is_padding, 0, x).transpose(*self.batch, *free, *self.contracted)
            return rows.reshape([math.prod(x.shape[a] for a in each) for each in axes])
        names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
        window = {name: value for name, value in self.conv.params if name in names}
        patches = lax.conv_general_dilated_patches(
            x, self.patch[1:], precision=lax.Precision.HIGHEST, **window
        )
        rows = jnp.moveaxis(jnp.where(is_padding, 0, patches), self.conv.numbers.out_spec[1], -1)
        return rows.reshape(-1, self.conv.groups, math.prod(self.patch)).swapaxes(0, 1)
