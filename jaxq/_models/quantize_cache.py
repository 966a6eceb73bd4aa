"""`quantize_cache`."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import Format
from jaxq._interpreter.cache_flow import cache_p
from jaxq._interpreter.facts import StandIns, stand_ins
from jaxq._interpreter.writes import filled
from jaxq._numerics.meshes import replicated
from jaxq._ops.quantize import cache_format, cache_layout, new_cache, tied_axes, without_derivative
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import as_floats, is_cache, is_qarray
from jaxq._qarray.transforms import Factors, LowRank
from jaxq._trees.conventions import name_of
from jaxq._trees.paths import Leaf, check_parameters, flatten, is_flax_instance
from jaxq._trees.rules import nearest_paths

_KEYS_OR_VALUES = re.compile(r"\b(k|v|kv|keys?|values?)\b")
_OTHER_STATE = re.compile(r"\b(masks?|bias|conv|ssm|rnn|recurrent|scales?|sin|cos)\b")


def quantize_cache(
    cache: Any,
    format: Format | str,
    *,
    axis: int | Sequence[int] = -1,
    include: str | Sequence[str] | None = None,
    sample: Any = None,
) -> Any:
    """Makes a model's KV cache narrow. Under `with_qarrays`, it rounds what is written into it.

    It takes the float arrays with three axes or more, or with two if none has more. If some are
    named as keys or values it takes only those, and it never takes a mask or a recurrent state. In
    an NNX module it takes only `nnx.Cache` variables, and in Linen's variables only the "cache"
    collection. It may be called inside the function that `with_qarrays` wraps.

    Args:
        cache: An array or any pytree, empty or already filled. It is not changed.
        format: Such as "int8", "fp8" or "uint4-g32-asym-f16-h64".
        axis: The axis or axes that blocks run along, and that each write must cover whole. The
            default gives each head of each token its own scales.
        include: Globs over the "/"-joined paths, for the arrays to take instead.
        sample: A float cache that the model has filled. Its mean over the tokens is kept apart,
            and only the rest of each entry is rounded. This is for keys with a large bias.

    Raises:
        ValueError: The format has a scale or table that all tokens share, or no array is a cache.

    >>> import jax.numpy as jnp, jaxq
    >>> cache = jaxq.quantize_cache(jnp.zeros((3, 2)), "int4")
    >>> cache = jaxq.with_qarrays(lambda c: c.at[1].set(jnp.array([7.0, 2.2])))(cache)
    >>> jaxq.dequantize(cache).tolist()
    [[0.0, 0.0], [7.0, 2.0], [0.0, 0.0]]
    """
    format, (leaves, structure) = cache_format(format), flatten(cache)
    check_parameters(leaves)
    chosen = _by_convention(leaves) if include is None else _included(leaves, include)
    if not chosen:
        raise ValueError(
            "quantize_cache found no cache, which is an array of floats with two axes or more; "
            "create it first, as by init with decode=True in Linen, or init_cache in NNX, or name "
            "it with include="
        )
    samples = None if sample is None else {leaf.keys: leaf.value for leaf in flatten(sample)[0]}
    axes = tuple(axis) if isinstance(axis, Sequence) else axis
    made = {id(leaf): _as_cache(leaf, format, axes, samples) for leaf in chosen}
    return structure.unflatten(made.get(id(leaf), leaf.value) for leaf in leaves)


def with_narrow_keys_and_values(cache: Any, format: Format) -> Any:
    """Takes only arrays that are named so, since nothing shows how they will be used."""
    leaves, structure = flatten(cache)
    named = (leaf for leaf in _by_convention(leaves) if _KEYS_OR_VALUES.search(name_of(leaf)))
    made = {id(x): _as_cache(x, format, -1, None) for x in named if not is_qarray(x.value)}
    return structure.unflatten(made.get(id(x), x.value) for x in leaves) if made else cache


def _has_floats(leaf: Leaf) -> bool:
    return leaf.is_array and jnp.issubdtype(leaf.value.dtype, jnp.floating)


def _by_convention(leaves: Sequence[Leaf]) -> list[Leaf]:
    floats = [x for x in leaves if _has_floats(x) and not _OTHER_STATE.search(name_of(x))]
    if any(_is_named_cache(leaf) or "params" in leaf.keys or _is_param(leaf) for leaf in leaves):
        floats = list(filter(_is_named_cache, floats))
    least = 3 if any(leaf.value.ndim > 2 for leaf in floats) else 2
    floats = [leaf for leaf in floats if leaf.value.ndim >= least]
    return [leaf for leaf in floats if _KEYS_OR_VALUES.search(name_of(leaf))] or floats


def _included(leaves: Sequence[Leaf], include: str | Sequence[str]) -> list[Leaf]:
    chosen = []
    for pattern in [include] if isinstance(include, str) else include:
        matched = (leaf for leaf in leaves if fnmatch.fnmatchcase(leaf.path, pattern))
        if not (arrays := [leaf for leaf in matched if _has_floats(leaf) and leaf.value.ndim > 1]):
            raise ValueError(
                f"include={pattern!r} matches no array of floats with two axes or more. A pattern "
                f"must match the whole path. Nearest paths: {nearest_paths(pattern, leaves)}"
            )
        chosen += arrays
    return chosen


def _is_named_cache(leaf: Leaf) -> bool:
    return leaf.keys[:1] == ("cache",) or is_flax_instance(leaf.box, "flax.nnx", "Cache")


def _is_param(leaf: Leaf) -> bool:
    return is_flax_instance(leaf.box, "flax.nnx", "Param")


def _as_cache(leaf: Leaf, format: Format, axis: Any, samples: dict[Any, Any] | None) -> Any:
    if is_cache(leaf.value) and leaf.value.format == format and samples is None:
        return leaf.value
    if is_qarray(leaf.value):
        raise ValueError(f"{leaf.path!r} is already {leaf.value.format}; start from the floats")
    try:
        x = jnp.asarray(leaf.value)
        layout = cache_layout(x.shape, x.dtype, format, axis)
        _check_finite(x, "it", "leave it out with include=")
        mean = None if samples is None else _mean(samples.get(leaf.keys), x.shape, layout)
        if stand_ins.value is StandIns.OBSERVED:
            return x
        if stand_ins.value is StandIns.REPLAYED:
            return cache_p.bind(*map(without_derivative, (x, *(mean or ()))), layout=layout)
        # Or XLA would round a constant, such as zeros, while it compiles.
        x = lax.optimization_barrier(x) if isinstance(x, jax.core.Tracer) else x
        return filled(layout, x, frozenset(), LowRank(mean)) if mean else new_cache(x, format, axis)
    except ValueError as error:
        raise ValueError(f"{leaf.path or 'the cache'!r}: {error}") from None


def _check_finite(x: jax.Array, name: str, fix: str) -> None:
    is_finite = jnp.isfinite(x).all()
    if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
        raise ValueError(f"{name} holds Inf or NaN, which would make whole blocks NaN; {fix}")


def _mean(sample: Any, shape: tuple[int, ...], layout: Layout) -> Factors:
    """Over the longest axis, and any other on which the sample's length is not the cache's."""
    tied = tied_axes(layout, shape)
    lengths: Any = getattr(sample, "shape", None)
    if lengths is None or len(lengths) != len(shape) or any(lengths[a] != shape[a] for a in tied):
        found = "nothing" if lengths is None else f"shape {lengths}"
        raise ValueError(f"it has shape {shape}, but the sample has {found} there")
    free = [a for a in range(len(shape)) if a not in tied]
    tokens = max(free, key=lambda a: max(shape[a], lengths[a]))
    axes = [a for a in free if a == tokens or lengths[a] != shape[a]]
    x = replicated(jnp.asarray(as_floats(sample), jnp.float32))
    _check_finite(x, "its sample", "pass one that the model filled")
    count = x.any(tied, keepdims=True).sum(axes, keepdims=True)  # rows of zeros are unwritten
    mean = x.sum(axes, keepdims=True) / jnp.maximum(count, 1)
    # Samplers reorder beams by indexing each leaf, so both factors have the batch's length.
    leading = shape[:tokens]
    left = jnp.broadcast_to(mean, (*leading, *mean.shape[tokens:]))
    right = jnp.ones((*leading, *[1] * (len(shape) - tokens)), jnp.float32)
    return Factors(left[..., None], right[..., None])
