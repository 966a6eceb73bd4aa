"""The tap that adds up the activations that meet a weight."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._kernels.dimensions import Dimensions
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import is_explicitly_sharded
from jaxq._transforms.jaxprs import Equation
from jaxq._transforms.primitives import product_of
from jaxq._transforms.taps import Tap, Tapped


class Sums(NamedTuple):
    """Running totals for each matrix of a stack, as arrays or as references to them."""

    count: Any
    minimum: Any
    maximum: Any
    products: Any

    @classmethod
    def empty(cls, matrices: int, inputs: int) -> "Sums":
        return cls(
            jnp.zeros(matrices, jnp.int32),
            jnp.full((matrices, inputs), jnp.inf, jnp.float32),
            jnp.full((matrices, inputs), -jnp.inf, jnp.float32),
            jnp.zeros((matrices, inputs, inputs), jnp.float32),
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Recorder(Tap):
    """References let it record from inside any loop or branch."""

    sums: Sums
    axes: Shape
    records: bool = True

    def observe(self, x: jax.Array, w: Tapped, eqn: Equation, *, swapped: bool) -> None:
        x = (jax.reshard(x, jax.P()) if is_explicitly_sharded(x) else x).astype(jnp.float32)
        if product := product_of(eqn):
            self._record(x, w, product.dims.swapped if swapped else product.dims)
        elif eqn.params.get("feature_group_count") == eqn.params.get("batch_group_count") == 1:
            inputs = tuple(eqn.params["dimension_numbers"].rhs_spec[1:])
            patches = _patches(x, [w.weight.shape[a] for a in inputs], eqn.params)
            self._record(patches, w, Dimensions(tuple(range(1, patches.ndim)), inputs))

    def _record(self, x: jax.Array, w: Tapped, dims: Dimensions) -> None:
        """Skips a product that contracts other axes than the first one did, or only a slice."""
        length, view = math.prod(x.shape[a] for a in dims.x_contracted), w.view
        if view.select(dims.w_contracted).sources != self.axes:
            return
        if length != self.sums.products.shape[-1] or x.size == 0:
            return
        pairs = zip(dims.w_contracted, dims.x_contracted, strict=True)
        inputs = [x_axis for *_, x_axis in sorted((view.axes[a], a, x_axis) for a, x_axis in pairs)]
        batch = [x.shape[a] for a in dims.x_batch]
        rows = x.transpose(*dims.x_batch, *dims.x_free(x.ndim), *inputs)
        rows = rows.reshape(math.prod(batch), -1, length)

        others = [a for a in range(w.matrix.ndim) if a not in dims.w_batch]
        matrices = w.matrix.transpose(*dims.w_batch, *others)
        matrices = jnp.broadcast_to(matrices, (*batch, *matrices.shape[len(batch) :]))
        matrices = matrices.reshape(len(rows), -1)
        if self.sums.count.shape == (1,):
            return self._add(lax.collapse(rows, 0, 2), 0)

        def add_one(i: jax.Array, _: None) -> None:
            self._add(rows[i // matrices.shape[1]], matrices.ravel()[i])

        lax.fori_loop(0, matrices.size, add_one, None)

    def _add(self, rows: jax.Array, matrix: int | jax.Array) -> None:
        count, minimum, maximum, products = self.sums
        count[matrix] += len(rows)
        minimum[matrix] = jnp.minimum(minimum[matrix], rows.min(0))
        maximum[matrix] = jnp.maximum(maximum[matrix], rows.max(0))
        products[matrix] += jnp.matmul(rows.T, rows, precision=lax.Precision.HIGHEST)


def _patches(x: jax.Array, shape: list[int], params: Any) -> jax.Array:
    """[positions, channels, *window]: what each output of a convolution multiplies."""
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
    return jnp.moveaxis(patches, numbers.out_spec[1], -1).reshape(-1, *shape)
