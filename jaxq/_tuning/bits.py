"""Checks what a device computes against NumPy, bit for bit."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._kernels.operations import Conv, Dimensions, Dot, Kernel, Problem
from jaxq._numerics.meshes import shape_of
from jaxq._ops.quantize import fake_quantize, quantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray
from jaxq._tuning import mx_reference
from jaxq._tuning.trials import Candidate, compiled_kernel, one_line

_LENGTH, _CHANNELS = 512, 256
# The activations' format, the weight's format and contracted axis, and the rows.
_PRODUCTS = [
    (None, "int4-g32", 0, 1),
    (None, "mxfp4", 1, 1),
    (None, "nvfp4", 1, 16),
    (None, "fp8", 0, 16),
    (None, "int4", 1, 200),
    ("int8", "int4-g32", 0, 16),
    ("int8", "int8", 0, 16),
    ("fp8", "fp8", 1, 16),
    ("mxfp8", "mxfp4", 1, 16),
]


class Check(NamedTuple):
    """`wrong` counts values. It is None if there were none to compare, and `error` says why."""

    case: str
    by: str
    wrong: int | None
    error: str | None = None


class ExactProduct(NamedTuple):
    """Small integers times powers of two, which every order of summing adds exactly."""

    name: str
    problem: Problem
    x: Any
    w: QArray
    expected: np.ndarray


def check(case: str, by: str, compute: Callable[[], Any], expected: np.ndarray) -> Check:
    try:
        actual, expected = np.asarray(compute()).astype(np.float32), expected.astype(np.float32)
    except Exception as failure:  # a compiler may raise anything
        return Check(case, by, None, one_line(failure))
    return Check(
        case, by, int(np.sum((actual != expected) & ~(np.isnan(actual) & np.isnan(expected))))
    )


def check_mx(implementation: Any, format: str, shape: Any, axis: int, dtype: Any) -> Check:
    """Both directions. `shape` has the blocked axis last."""
    rows = mx_reference.hostile_rows(*shape).astype(dtype)
    x, expected = (y if axis else y.T for y in (rows, mx_reference.round_trip(rows, format)))
    run = functools.partial(fake_quantize, x, format, axis=axis, implementation=implementation)
    case = f"quantize {x.dtype}{list(x.shape)} to {format} along {axis}"
    return check(case, implementation, run, expected)


def check_division(format: str) -> Check:
    """Integer formats divide, and so does the choice of their scales. Many values are near ties."""
    top, rng = np.float32(element_of(Format.parse(format)).peak), np.random.default_rng(0)
    peak = rng.uniform(1, 2, (4096, 1)).astype(np.float32)
    x = (rng.integers(-int(top), int(top), (4096, 32)) + 0.5).astype(np.float32) * (peak / top)
    x[:, :1], scale = peak, peak / top
    case = f"quantize float32{list(x.shape)} to {format} along 1"

    def parts() -> np.ndarray:
        q = quantize(x, format)
        return np.hstack([np.asarray(q.values).astype(np.float32), q.scale])

    return check(case, "xla", parts, np.hstack([np.rint(x / scale), scale]))


def check_product(product: ExactProduct, kernel: Kernel) -> Check:
    name, problem, x, w, expected = product
    return check(
        name, kernel.name, lambda: compiled_kernel(problem, Candidate(kernel), x, w)(), expected
    )


def exact_products(platform: str, dtype: Any) -> Iterator[ExactProduct]:
    rng = np.random.default_rng(0)

    def operand(format: str | None, count: int, axis: int) -> tuple[Any, np.ndarray]:
        """And its numbers, with the contracted axis last."""
        values = rng.choice([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6], (count, _LENGTH))
        if format is None:
            return jnp.asarray(values, dtype), values
        parsed = Format.parse(format)
        block = jax.eval_shape(lambda: quantize(jnp.ones(_LENGTH), parsed)).block_shape[0]
        scale = 2.0 ** rng.integers(-1, 2, (count, _LENGTH // block))
        parts = (part if axis else part.T for part in (values, scale))
        tensor_scale = 1.0 if parsed.two_level else None
        q = QArray.from_parts(*parts, parsed, axis=axis, tensor_scale=tensor_scale, dtype=dtype)  # type: ignore
        return q, values * scale.repeat(block, 1)

    def case(name: str, op: Dot | Conv, x: Any, w: QArray, expected: np.ndarray) -> ExactProduct:
        return ExactProduct(name, Problem(op, shape_of(x), shape_of(w), platform), x, w, expected)

    for activations, format, axis, rows in _PRODUCTS:
        (x, left), (w, right) = operand(activations, rows, 1), operand(format, _CHANNELS, axis)
        name = f"{activations or np.dtype(dtype)}[{rows}, {_LENGTH}] times {format} along {axis}"
        op = Dot(Dimensions((1,), (axis,)), None, np.dtype(np.float32))
        yield case(name, op, x, w, left @ right.T)
    convolve = functools.partial(jax.lax.conv, window_strides=(1,), padding="VALID")
    for activations in (None, "int8"):
        (x, left), (w, right) = operand(activations, 2, 1), operand("int8", _CHANNELS, 1)
        x, w = (_in_pairs(y) for y in (x, w))
        (eqn,) = jax.make_jaxpr(convolve)(*(jnp.ones(y.shape, jnp.float32) for y in (x, w))).eqns
        conv = Conv(tuple(eqn.params.items()), np.dtype(np.float32))
        x, name = x if activations else jnp.asarray(x, jnp.float32), activations or "float32"
        yield case(f"a convolution of {name} with int8", conv, x, w, (left @ right.T)[..., None])


def _in_pairs(x: Any) -> Any:
    """From [count, length] to [count, features, a window of two]."""
    shape = x.shape[0], x.shape[1] // 2, 2
    return structure.reshape(x, shape) if isinstance(x, QArray) else x.reshape(shape)
