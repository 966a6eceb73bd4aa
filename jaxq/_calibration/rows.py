"""Any product as rows [B, rows, K] times matrices [B, K, N]."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._interpreter.sites import Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.operations import Conv, Dimensions
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import replicated

Labels = dict[str, jax.Array]


class Part(NamedTuple):
    """A run of a batch's rows, in shares of them all."""

    start: float
    stop: float

    def of(self, rows: int) -> slice:
        return slice(math.ceil(rows * self.start), math.ceil(rows * self.stop))


ALL = Part(0, 1)


class AsRows(NamedTuple):
    """Equal for products that make the same rows of one input.

    Attributes:
        batch: The axes of a dot's input along which each matrix has rows of its own.
        contracted: Those that it sums over.
        conv: A convolution, whose rows are its patches, with an entry of B for each group.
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

    def __call__(
        self, x: jax.Array, padding: jax.Array | None = None, part: Part = ALL
    ) -> jax.Array:
        """Rows of padding are zeros. It broadcasts against `x`, or a convolution's result."""
        is_padding = False if padding is None else replicated(padding)
        if self.conv is not None:
            rows = _patches(x, self.patch, dict(self.conv.params), is_padding)
            rows = rows.reshape(-1, self.conv.groups, math.prod(self.patch)).swapaxes(0, 1)
        else:
            entries, inputs = (
                math.prod(x.shape[a] for a in s) for s in (self.batch, self.contracted)
            )
            rows = jnp.where(is_padding, 0, x).transpose(
                *self.batch, *self._free(x.ndim), *self.contracted
            )
            rows = rows.reshape(entries, -1, inputs)
        return rows[:, part.of(rows.shape[1])]

    def _free(self, ndim: int) -> list[int]:
        return [a for a in range(ndim) if a not in self.batch + self.contracted]


def matrix_axes(site: Site, ndim: int) -> tuple[Shape, Shape, Shape]:
    """The weight's axes that make B, K and N."""
    dims = Dimensions((), site.contracted, (), site.batch)
    return site.batch, site.contracted, dims.w_free(ndim)


def flat_labels(site: Site, w: Weight) -> Labels:
    """Integers that broadcast to [B, K, N]. NaN becomes -1."""
    groups = matrix_axes(site, w.value.ndim)

    def flat(label: jax.Array) -> jax.Array:
        kept = [a for axes in groups if any(label.shape[a] != 1 for a in axes) for a in axes]
        shape = [n if a in kept else 1 for a, n in enumerate(w.value.shape)]
        label = jnp.broadcast_to(replicated(label), shape).transpose(sum(groups, ()))
        label = label.reshape([math.prod(shape[a] for a in axes) for axes in groups])
        if isinstance(site.op, Conv) and label.shape[2] != 1:
            label = label.reshape(label.shape[1], site.op.groups, -1).swapaxes(0, 1)
        return jnp.nan_to_num(label, nan=-1).astype(jnp.int32)

    return {name: flat(jnp.asarray(label)) for name, label in w.labels.items()}


def _patches(x: jax.Array, shape: Shape, params: Any, padding: Any) -> jax.Array:
    """[*positions, channels and window]: what each output of a convolution multiplies (im2col)."""
    numbers = params["dimension_numbers"]
    patches = lax.conv_general_dilated_patches(
        x,
        shape[1:],
        params["window_strides"],
        params["padding"],
        params["lhs_dilation"],
        params["rhs_dilation"],
        numbers,
        lax.Precision.HIGHEST,
    )
    return jnp.moveaxis(jnp.where(padding, 0, patches), numbers.out_spec[1], -1)
