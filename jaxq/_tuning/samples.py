"""Random operands for an abstract product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import element_of, has_e8m0_scale
from jaxq._qarray.qarray import QArray, leaves_of, with_leaves

_TOP_EXPONENT_BIT, _NEGATIVE_ZERO = 0x40, 0x80


def sample(like: Any, rng: np.random.Generator) -> Any:
    """An array or QArray with the type of `like`, whose entries are finite and near one."""
    if not isinstance(like, QArray):
        return jnp.asarray(rng.standard_normal(like.shape, np.float32), like.dtype)
    stored, element = leaves_of(like), element_of(like.format)
    data = rng.integers(0, 256, stored.data.shape, np.uint8)
    if element.floating and element.bits == 8:  # leave out every type's NaN and Inf
        data &= 0xFF ^ _TOP_EXPONENT_BIT
        data[data == _NEGATIVE_ZERO] = 0
    side = {name: _grid(name, leaf, like, rng) for name, leaf in stored.side.items()}
    return jax.tree.map(jnp.asarray, with_leaves(like, data=data.view(stored.data.dtype), **side))


def _grid(name: str, leaf: Any, q: QArray, rng: np.random.Generator) -> np.ndarray:
    if name == "zero_point":
        values = rng.integers(0, 2, leaf.shape)
    elif leaf.dtype == np.uint8:  # codes of E8M0 or E4M3, from 1/8 to 1
        values = rng.integers(*(124, 128) if has_e8m0_scale(q.format) else (32, 57), leaf.shape)
    else:
        values = rng.uniform(0.02, 0.08, leaf.shape)
    return np.asarray(values).astype(leaf.dtype)
