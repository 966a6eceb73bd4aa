"""The C++ CPU kernels: which problems they take, and the operands that they are called with."""

import ctypes
import dataclasses
import functools
import math
import pathlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of, has_e8m0_scale
from jaxq._kernels import low_precision
from jaxq._kernels.operations import (
    ALONE,
    Dimensions,
    Kernel,
    Problem,
    abstract_stack,
    as_stack,
    contracted_axis,
    keeps_axis_order,
    row_count,
    why_not_one_table,
)
from jaxq._numerics import blocks
from jaxq._numerics.scales import total_scale
from jaxq._qarray import structure
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.qarray import QArray, layout_of, leaves_of
from jaxq._qarray.views import View
from jaxq.dtypes import _float32 as f32

TARGET = "jaxq_product"
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_vnni", "neon")
_PATH = pathlib.Path(__file__).with_name("native_kernels.so")
LEAVES = frozenset({"scale", "zero_point", "offset", "tensor_scale", "table"})
# The enums of native/product.h.
_TYPES = ("other", "uint8", "int8", "int32", "float16", "bfloat16", "float32", "e8m0", "e4m3")
_KINDS = ("table", "signed", "unsigned", "float", "twice fp4")
_SPECIALS = ("none", "ieee", "all ones", "negative zero")


class Library(NamedTuple):
    """This machine's instruction sets, with the best last, or why there are none."""

    instruction_sets: tuple[str, ...] = ()
    missing: str | None = None
    has_bfloat16_dots: bool = False


@functools.cache
def library() -> Library:
    fix = "install a C++17 compiler (g++ or clang++), then jaxq again with --no-cache-dir"
    if not _PATH.exists():
        return Library(missing=f"jaxq was built without its native kernels; {fix}")
    try:
        compiled = ctypes.CDLL(str(_PATH))
        # Before the back end starts, a handler that XLA rejects would keep it from starting.
        jax.local_devices(backend="cpu")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(compiled.jaxq_product), "cpu")
    except (OSError, RuntimeError) as error:
        return Library(missing=f"its library does not load ({error}); {fix}")
    sets = tuple(name for i, name in enumerate(INSTRUCTION_SETS) if compiled.jaxq_supports(i))
    return Library(sets, has_bfloat16_dots=bool(compiled.jaxq_has_fast_bfloat16_dots()))


class Options(NamedTuple):
    """As in native/multiply.h. `stream_axis` is the axis that codes are packed along."""

    instruction_set: int
    kind: int
    bits: int
    mantissa_bits: int
    bias: int
    specials: int
    fraction_bits: int
    twice_center: int
    stride: int
    stream_axis: int
    contracted_axis: int
    block: int
    channel_block: int
    byte_scale: int
    rounding: int
    group: int
    x_block: int
    bfloat16_dots: int


class Matrices(NamedTuple):
    """A weight as `as_stack` gives it, and where it lies in any stack that it was taken from."""

    stack: QArray
    axis: int
    view: View | None = None


def why_not_here(problem: Problem) -> str | None:
    if problem.exported:
        return "jax.export must stay portable, and this is a custom call"
    if jnp.float64 in (problem.op.dtype, problem.x.dtype):
        return "it sums in float32, and this product is float64"
    return problem.why_not_local or library().missing


def why_not(problem: Problem) -> str | None:
    if (reason := why_not_here(problem)) or not element_of(problem.w.format).learned:
        return reason
    stack, _ = abstract_stack(problem.w, problem.op.dims)
    return why_not_one_table(stack) if stack else "its blocks do not survive flattening"


def _has_integer_codes(q: QArray) -> bool:
    """The kernel finds out whether a learned table is integers times a step, as most are."""
    element = element_of(q.format)
    is_table = element.floating or element.learned
    return low_precision.are_integers(q) or bool(is_table and element.bits <= 4)


def _why_not_integer(problem: Problem) -> str | None:
    x, w, dims = problem.x, problem.w, problem.op.dims
    if not low_precision.are_integers(x) or not _has_integer_codes(w):
        return "the activations must be integers, and the weight integers, FP4 or a short table"
    if reason := why_not(problem):
        return reason
    (rows, x_axis), (matrix, axis) = _abstract_merged(x, dims.swapped), _abstract_merged(w, dims)
    in_order = list(dims.x_inputs) == sorted(dims.x_inputs)
    if rows is None or matrix is None or not in_order:
        return "the blocks must survive flattening the contracted axes"
    if (group := _group(rows, x_axis, matrix, axis)) % 8 or group < 16:
        return "groups must be multiples of 8 from 16"
    if structure.packed_axis(matrix) not in (None, matrix.ndim - 2 + axis):
        return "the codes must be packed along the contracted axis"
    return None


def _merged(q: QArray, dims: Dimensions) -> tuple[QArray | None, bool]:
    """The stack, and whether it has the leaves of `q` as they are.

    Axes merge only if the inner one has no short block, as heads of 80 have in groups of 32.
    """
    if (stack := as_stack(q, dims)[0]) is not None:
        return stack, True
    blocked = (a for a in range(q.ndim) if q.block_shape[a] < q.shape[a])
    q = structure.with_extents(q, {a: math.gcd(q.block_shape[a], q.shape[a]) for a in blocked})
    return as_stack(q, dims)[0], False


def _abstract_merged(q: QArray, dims: Dimensions) -> tuple[QArray | None, int]:
    return jax.eval_shape(lambda q: _merged(q, dims)[0], q), contracted_axis(q, dims)


def _matrices(q: QArray, view: View | None, dims: Dimensions) -> Matrices:
    stack, is_whole = _merged(q, dims)
    if stack is None:  # with a scale for every entry, any axes can be merged
        stack = as_stack(structure.split_blocks(q, range(q.ndim)), dims)[0]
    assert stack is not None
    view = view if is_whole and keeps_axis_order(q, dims) else None
    return Matrices(stack, contracted_axis(q, dims), view)


def _as_rows(x: jax.Array, dims: Dimensions) -> jax.Array:
    rows = x.transpose(*dims.x_batch, *dims.x_free(x.ndim), *dims.x_inputs)
    return rows.reshape(-1, row_count(x, dims), math.prod(x.shape[a] for a in dims.x_inputs))


def _with_siblings(problem: Problem, x: list[Any], own: Matrices, options: Options) -> jax.Array:
    """Each sibling makes the same call, and XLA keeps one of them.

    Within a loop, it does not always see that two quantizers of its own give the same `x`.
    """
    given = ALONE if isinstance(problem.x, QArray) and not options.x_block else problem.siblings
    siblings = given.map(lambda each: _matrices(each[0], each[1], problem.op.dims))
    form = functools.partial(_stored_form, is_integer=bool(options.group))
    before, after = siblings.if_all(lambda each: form(each) == form(own))
    y = call(x, [*before, own, *after], options)[len(before)]
    return y.reshape(problem.op.result_shape(problem.x.shape, problem.w.shape))


def _run(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    own = _matrices(w, problem.view, problem.op.dims)
    rows = _as_rows(x.astype(jnp.float32), problem.op.dims)
    return _with_siblings(problem, [rows, None, None], own, options_for(problem, own))


def _run_integer(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    dims = problem.op.dims
    own, (rows, is_whole) = _matrices(w, problem.view, dims), _merged(x, dims.swapped)
    assert rows is not None
    x_axis = contracted_axis(x, dims.swapped)
    options = options_for(problem, own, _group(rows, x_axis, own.stack, own.axis))
    if x_axis == 0:
        rows = rows.transpose(*range(rows.ndim - 2), -1, -2)
    is_int8 = dataclasses.replace(x.format, block=(0, 1)) == Format.parse("int8")
    if problem.unrounded is not None and is_int8 and x.format.block[1] == 1 and is_whole:
        # The kernel quantizes them itself, which saves XLA two loops to compile and to run.
        operands = [_as_rows(f32.widen(problem.unrounded), dims), None, None]
        options = options._replace(x_block=min(rows.block_shape[-1], rows.shape[-1]))
    else:
        operands = jax.tree.map(_three_axes, _values_and_grids(rows, options.group))
    return _with_siblings(problem, operands, own, options)


NATIVE = Kernel("native", (None, "native"), ("cpu",), LEAVES, why_not, _run)
NATIVE_INTEGER = Kernel(
    "native_integer",
    (None, "native"),
    ("cpu",),
    low_precision.INTEGER_LEAVES | {"table"},
    _why_not_integer,
    _run_integer,
    quantized_input=True,
)


def _group(x: QArray, x_axis: int, w: QArray, w_axis: int) -> int:
    """How many consecutive inputs share a scale on both sides."""
    sides = (x, x_axis - 2), (w, w_axis - 2)
    extents = [q.block_shape[a] for q, a in sides if structure.grid_shape(q)[a] > 1]
    return math.gcd(*extents) or 8 * w.shape[w_axis - 2]


def _values_and_grids(rows: QArray, group: int) -> list[Any]:
    """The int8 values, and a scale and any zero point for each group."""
    values, zero_point = low_precision.signed_bytes(rows)
    shape = (*rows.shape[:-1], -(-rows.shape[-1] // group))
    block = (*rows.block_shape[:-1], -(-rows.block_shape[-1] // group))
    scale = total_scale(leaves_of(rows).scale, leaves_of(rows).tensor_scale, rows.format)
    return [values, *jax.tree.map(lambda x: blocks.spread(x, block, shape), [scale, zero_point])]


def _three_axes(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[-2:])


def _stored_form(matrices: Matrices, is_integer: bool) -> dict[str, int]:
    q, axis = matrices.stack, matrices.axis
    element, packed, block = element_of(q.format), structure.packed_axis(q), q.block_shape[-2:]
    if packed is not None:
        stream = packed - (q.ndim - 2)
    else:  # bytes can be read along either axis, and scales are cheapest along their blocks
        stream = 1 - axis if not is_integer and block[axis] == 1 < block[1 - axis] else axis
    return _describe(element, is_integer) | {
        "twice_center": int(2 * element.center) * layout_of(q).centered,
        "stride": 8 if packed is None else element.bits,
        "stream_axis": stream,
        "contracted_axis": axis,
        "block": block[stream],
        "channel_block": block[1 - stream],
        "byte_scale": _TYPES.index("e8m0" if has_e8m0_scale(q.format) else "e4m3"),
    }


def options_for(problem: Problem, matrices: Matrices, group: int = 0) -> Options:
    """`group` is 0 for float activations."""
    rounds, is_bfloat16 = problem.rounds_weight, problem.x.dtype == problem.w.dtype == jnp.bfloat16
    return Options(
        instruction_set=INSTRUCTION_SETS.index(library().instruction_sets[-1]),
        **_stored_form(matrices, is_integer=bool(group)),
        rounding=_TYPES.index(problem.w.dtype.name if rounds and not group else "float32"),
        group=group,
        x_block=0,
        bfloat16_dots=is_bfloat16 and not group and library().has_bfloat16_dots,
    )


def call(x: list[Any], weights: list[Matrices], options: Options) -> list[jax.Array]:
    """The rows `x`, with any scales and zero points, times each weight."""
    shapes = [(*x[0].shape[:2], w.stack.shape[-1 - w.axis]) for w in weights]
    operands = [_weight_operands(w.stack, w.view) for w in weights]
    return custom_call(shapes, x, operands, options, _table(element_of(weights[0].stack.format)))


def custom_call(
    shapes: list[Any], x: list[Any], weights: list[list[Any]], options: Options, table: np.ndarray
) -> list[jax.Array]:
    """Absent operands are None, and are left out, as each one costs time at every call."""
    present = [sum(1 << i for i, y in enumerate(x + w) if y is not None) for w in weights]
    handler: Any = jax.ffi.ffi_call(TARGET, [jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes])
    numbers = np.array([*options, *present], np.int64)
    return handler(*jax.tree.leaves((x, weights)), options=numbers, table=table)


def _weight_operands(q: QArray, view: View | None) -> list[Any]:
    """The codes, scales, zero points, offsets, tensor scales, indices and tables."""
    own, count, index = leaves_of(q), math.prod(q.shape[:-2]), None
    if own.tensor_scale is not None and own.tensor_scale.shape[-2:] != (1, 1):  # joined weights
        scale = total_scale(own.scale, own.tensor_scale, q.format)
        own, view = own._replace(scale=scale, tensor_scale=None), None
    tensor_scale, table = jax.tree.map(
        lambda x: jnp.broadcast_to(x, q.shape[:-2] + x.shape[q.ndim - 2 :]).reshape(count, 1, -1),
        (own.tensor_scale, own.table),
    )
    stored: Leaves = jax.tree.map(_three_axes, own._replace(tensor_scale=None, table=None))
    if view and (in_place := view.matrices(stored, structure.packed_axis(q) is not None)):
        stored, index = in_place[0], in_place[1].reshape(count, 1, 1)
        if math.prod(view.outer) == len(stored.data):
            # Before JAX 0.12, XLA fuses a write into a reshape of a cache, and so copies it.
            stored = jax.tree.map(lambda x: x.reshape(*view.outer or [1], *x.shape[1:]), stored)
    stored = jax.tree.map(lambda x: x.astype("float32") if x.dtype == "float64" else x, stored)
    return [stored.data, stored.scale, stored.zero_point, stored.offset, tensor_scale, index, table]


def _describe(element: Element, is_integer: bool) -> dict[str, int]:
    info, specials = element.floating, "none"
    if info and info.nan_code is not None:
        specials = "all ones" if info.has_negative_zero else "negative zero"
    kind = "float" if info else "signed" if element.signed else "unsigned"
    if element.learned or _table(element).size > 1:
        kind = "twice fp4" if is_integer and info else "table"
    return {
        "kind": _KINDS.index(kind),
        "bits": element.bits,
        "mantissa_bits": info.mantissa_bits if info else 0,
        "bias": info.bias if info else 0,
        "specials": _SPECIALS.index("ieee" if info and info.has_inf else specials),
        "fraction_bits": -int(math.log2(element.unit)),
    }


def _table(element: Element) -> np.ndarray:
    """Every value of an element with a fixed table. Others get a placeholder."""
    if element.floating and element.bits <= 4:
        return np.arange(1 << element.bits, dtype=np.uint8).view(element.name).astype(np.float32)
    return np.array(element.table or [0], np.float32)
