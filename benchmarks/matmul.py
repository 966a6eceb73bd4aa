"""Times float32 rows times a quantized weight, beside dense float32, onnxruntime and Qwix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import typer
from measure import against, compile_for, print_table, race, use_instruction_set
from onnxruntime_peer import matmul_nbits
from peaks import reader
from qwix_peer import qwix_matmul, qwix_quantize

import jaxq

# The most time, as a fraction of the peer's, by the number of rows.
ONNXRUNTIME_TARGETS = {None: {1: 0.8, 8: 0.8, 256: 1.0}, "int8-g32": {1: 1.0, 8: 1.0, 256: 1.0}}
DENSE_TARGETS = {
    **{format: {1: 0.35, 8: 0.6} for format in ("nf4-g64", "mxfp4", "nvfp4")},
    **{format: {1: 0.6, 8: 0.9} for format in ("int3-g32", "mxfp6", "int8", "mxfp8")},
}


def rows_for(w, count):
    return jax.random.normal(jax.random.key(1), (count, len(w)))


def product(x, w, format, axis, activations=None):
    """With `axis=1` the weight is stored as [outputs, inputs]."""
    q = jaxq.quantize(w.T if axis else w, format, axis=axis)
    fn = jaxq.with_qarrays(lambda x, w: x @ (w.T if axis else w), activations=activations)
    compiled = compile_for(fn, x, q)
    rounded = jaxq.fake_quantize(x, activations) if activations else x
    np.testing.assert_allclose(compiled(), rounded @ jaxq.dequantize(q.T if axis else q), atol=1e-2)
    return compiled


def beside_onnxruntime(w, rounds):
    theirs = qwix_quantize(w, "int4-g32", 0)
    for activations, targets in ONNXRUNTIME_TARGETS.items():
        onnxruntime = matmul_nbits(w, accuracy_level=4 if activations else 0)
        for rows, target in targets.items():
            x = rows_for(w, rows)
            contenders = {axis: product(x, w, "int4-g32", axis, activations) for axis in (0, 1)}
            contenders["onnxruntime"] = functools.partial(onnxruntime, x)
            contenders["dense"] = compile_for(jnp.matmul, x, w)
            ms = race(contenders, rounds, warm_ups=2)
            qwix = race({"qwix": compile_for(qwix_matmul, x, theirs)}, 3)["qwix"]
            ratios = (against(ms[axis] / ms["onnxruntime"], at_most=target) for axis in (0, 1))
            yield activations or "float32", rows, *ms.values(), qwix, *ratios


def beside_dense(w, rounds):
    for format, targets in DENSE_TARGETS.items():
        for rows in (1, 8, 256):
            x = rows_for(w, rows)
            contenders = {axis: product(x, w, format, axis) for axis in (0, 1)}
            contenders["dense"] = compile_for(jnp.matmul, x, w)
            ms = race(contenders, rounds if rows < 256 else rounds // 3 + 1, warm_ups=2)
            ratios = (against(ms[a] / ms["dense"], at_most=targets.get(rows)) for a in (0, 1))
            yield format, rows, *ms.values(), *ratios


def from_memory(w, rounds, copies=16):
    """One row times more weights than a cache holds, beside only reading as many bytes."""
    x, keys = rows_for(w, 1), jax.random.split(jax.random.key(2), copies)
    for format in ("int4-g32", "nvfp4", "int8"):
        contenders = {}
        for axis, spec in enumerate(("rk,kn", "rk,nk")):
            draw = functools.partial(jax.random.uniform, shape=w.T.shape if axis else w.shape)
            weights = [jaxq.quantize(draw(key), format, axis=axis) for key in keys]
            each = jaxq.with_qarrays(lambda x, ws, s=spec: [jnp.einsum(s, x, w) for w in ws])
            contenders[axis] = compile_for(each, x, weights)
        size = sum(q.nbytes for q in weights)
        contenders["read"] = reader(size)
        ms = race(contenders, rounds)
        yield format, size / ms["read"] / 1e6, *(against(ms["read"] / ms[a]) for a in (0, 1))


def main(
    inputs: int = 4096, outputs: int = 8192, rounds: int = 15, instruction_set: str | None = None
):
    w = jax.random.normal(jax.random.key(0), (inputs, outputs))
    title = f"times {inputs} x {outputs}, {use_instruction_set(instruction_set)}"
    times, axes = ("axis 0 ms", "axis 1 ms"), ("axis 0", "axis 1")
    peers = "onnxruntime ms", "dense ms", "Qwix ms", *(f"{axis} / onnxruntime" for axis in axes)
    print_table(f"int4-g32 {title}", ("x", "rows", *times, *peers), beside_onnxruntime(w, rounds))
    peers = "dense ms", *(f"{axis} / dense" for axis in axes)
    print_table(f"Rows {title}", ("format", "rows", *times, *peers), beside_dense(w, rounds))
    peers = "reading GB/s", *(f"{axis} / that" for axis in axes)
    print_table(f"Bandwidth of one row {title}", ("format", *peers), from_memory(w, rounds))


if __name__ == "__main__":
    typer.run(main)
