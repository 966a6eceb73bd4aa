"""`quantize_cache`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxq._formats.format import Format, element_of
from jaxq._numerics.scales import activation_scaling
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import QArray, is_cache, is_qarray, relayout
from jaxq._trees.paths import Leaf, check_parameters, flatten, is_flax_instance


def quantize_cache(cache: Any, format: Format | str, *, axis: int | Sequence[int] = -1) -> Any:
    """Makes a model's KV cache narrow. Under `with_qarrays`, it rounds what is written into it.

    It takes the float arrays with three axes or more, or with two if none has more. In an NNX
    module it takes only `nnx.Cache` variables, and in Linen's variables only the "cache"
    collection. Indices and other leaves are left as they are.

    Args:
        cache: An array or any pytree, empty or already filled. It is not changed.
        format: Such as "int8", "fp8" or "uint4-g32-asym-f16-h64".
        axis: The axis or axes that blocks run along, and that each write must cover whole. The
            default gives each head of each token its own scales.

    Raises:
        ValueError: The format has a scale or table that all tokens share, or no array is a cache.

    >>> import jax.numpy as jnp, jaxq
    >>> cache = jaxq.quantize_cache(jnp.zeros((3, 2)), "int4")
    >>> cache = jaxq.with_qarrays(lambda c: c.at[1].set(jnp.array([7.0, 2.2])))(cache)
    >>> jaxq.dequantize(cache).tolist()
    [[0.0, 0.0], [7.0, 2.0], [0.0, 0.0]]
    """
    format = Format.parse(format)
    if format.block[1] != 1 or format.two_level or element_of(format).learned:
        raise ValueError(
            f"'{format}' has a scale or a table that several tokens share, so each write would "
            "round old entries again; use a format such as int8, fp8, mxfp4 or int4-g32"
        )
    leaves, structure = flatten(cache)
    check_parameters(leaves)
    floats = [x for x in leaves if x.is_array and jnp.issubdtype(x.value.dtype, jnp.floating)]
    if any(_is_named_cache(leaf) or "params" in leaf.keys or _is_param(leaf) for leaf in leaves):
        floats = list(filter(_is_named_cache, floats))
    least = 3 if any(leaf.value.ndim > 2 for leaf in floats) else 2
    chosen = {id(leaf) for leaf in floats if leaf.value.ndim >= least}
    if not chosen:
        raise ValueError(
            "quantize_cache found no cache, which is an array of floats with two axes or more; "
            "create it first, as by init with decode=True in Linen, or init_cache in NNX"
        )
    return structure.unflatten(
        _as_cache(leaf, format, axis) if id(leaf) in chosen else leaf.value for leaf in leaves
    )


def _is_named_cache(leaf: Leaf) -> bool:
    return leaf.keys[:1] == ("cache",) or is_flax_instance(leaf.box, "flax.nnx", "Cache")


def _is_param(leaf: Leaf) -> bool:
    return is_flax_instance(leaf.box, "flax.nnx", "Param")


def _as_cache(leaf: Leaf, format: Format, axis: int | Sequence[int]) -> QArray:
    if is_cache(leaf.value) and leaf.value.format == format:
        return leaf.value
    if is_qarray(leaf.value):
        raise ValueError(f"{leaf.path!r} is already {leaf.value.format}; start from the floats")
    try:
        return relayout(
            quantize(leaf.value, format, axis=axis, scaling=activation_scaling(None, format)),
            is_cache=True,
        )
    except ValueError as error:
        raise ValueError(f"{leaf.path or 'the cache'!r}: {error}") from None
