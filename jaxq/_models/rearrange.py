"""`rearrange`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding

from jaxq._interpreter.call import open_call, qarrays_of, run_call
from jaxq._models.mover import Mover
from jaxq._trees.paths import listed

P = ParamSpec("P")
Result = TypeVar("Result")


def rearrange(fn: Callable[P, Result]) -> Callable[P, Result]:
    """Lets a converter that was written for float weights move QArrays, and keeps them packed.

    `dequantize(rearrange(fn)(tree))` has the bits of `fn(dequantize(tree))`. A weight that `fn`
    only renames, transposes, reshapes, indexes, splits, joins, stacks or casts comes back as a
    QArray, and is never rounded again. Pieces in different formats are widened to one that holds
    them all. A weight that `fn` does arithmetic on comes back as floats.

    Args:
        fn: A function of any arguments, written with `jax.numpy`. It is traced on shapes, and then
            run one result at a time. The arguments may be abstract, sharded, or traced by `jit`.

    Raises:
        ValueError: No QArray holds a moved weight exactly. The message names it and the operation.
        TypeError: `fn` gives a weight to NumPy.

    >>> import jax.numpy as jnp, jaxq
    >>> formats = {"layers.0.weight": "int4-g32", "layers.1.weight": "int8"}
    >>> tensors = {name: jaxq.quantize(jnp.ones((8, 64)), f) for name, f in formats.items()}
    >>> jaxq.rearrange(lambda t: jnp.stack([w.T for w in t.values()]))(tensors)
    QArray(float32[2, 64, 8] as int8-g32, block=(1, 32, 1))
    """
    if not callable(fn):
        raise TypeError(f"rearrange needs a function of the weights, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = open_call(fn, args, kwargs)
        try:
            result, mover = _run_on_shapes(call) if _is_abstract(call) else _run(call, {})
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "the function given to rearrange passes a weight to NumPy, which cannot keep it "
                "packed; use jax.numpy there (jnp.stack for np.stack, jnp.asarray for np.asarray)"
            ) from error
        if mover.costly:
            warnings.warn(
                f"the blocks of {listed(mover.costly)} had to be cut so small that they are no "
                "longer smaller than floats; move whole blocks, or quantize after rearranging",
                stacklevel=2,
            )
        return result

    return wrapped


def _run(call: Any, shardings: dict[int, tuple[Any, Any]]) -> tuple[Any, Mover]:
    mover = Mover(qarrays_of(call), shardings)
    return run_call(call, lambda _: mover, converts=True), mover


def _is_abstract(call: Any) -> bool:
    """A template of shapes beside real weights is not."""
    weights = [leaf.value for leaf in qarrays_of(call)]
    if weights:
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights))
    kinds = [x for x in jax.tree.leaves(call) if hasattr(x, "shape")]
    return bool(kinds) and all(isinstance(x, jax.ShapeDtypeStruct) for x in kinds)


def _run_on_shapes(call: Any) -> tuple[Any, Mover]:
    """`eval_shape`, for any leaves, and with the shardings that it drops on an Auto mesh."""
    leaves, tree = jax.tree.flatten(call)
    abstract = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    found: list[Any] = []

    def run(tracers: dict[int, Any]) -> dict[int, Any]:
        given = {id(tracers[i]): (tracers[i], x.sharding) for i, x in abstract.items()}
        traced = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | tracers).values())
        result, mover = _run(traced, given)
        results, result_tree = jax.tree.flatten(result)
        arrays = {i: y for i, y in enumerate(results) if isinstance(y, jax.Array)}
        shardings = {i: given[id(y)][1] for i, y in arrays.items() if id(y) in given}
        others = [None if i in arrays else y for i, y in enumerate(results)]
        found.extend([others, result_tree, shardings, mover])
        given.clear()
        return arrays

    shapes = jax.eval_shape(run, abstract)
    results, result_tree, shardings, mover = found
    named = (x.sharding for x in abstract.values() if isinstance(x.sharding, NamedSharding))
    meshes: dict[Any, Any] = {each.mesh.abstract_mesh: each.mesh for each in named}
    for i, y in shapes.items():
        sharding = shardings.get(i) or y.sharding
        if isinstance(sharding, NamedSharding):  # an Explicit mesh comes back without its devices
            sharding = sharding.update(mesh=meshes.get(sharding.mesh, sharding.mesh))
        results[i] = y.update(sharding=sharding) if sharding else y
    return jax.tree.unflatten(result_tree, results), mover
