"""Times float32 rows times a quantized weight, beside dense float32, Qwix and onnxruntime."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import typer
from measure import against, compile_for, print_table, race
from onnxruntime_peer import matmul_nbits
from qwix_peer import qwix_matmul, qwix_quantize

import jaxq

ONE_ROW_TARGETS = {"int8": 1.2, "int4-g32": 0.75, "mxfp4": 1.2}


def main(inputs: int = 4096, outputs: int = 8192, rounds: int = 15):
    w = jax.random.normal(jax.random.key(0), (inputs, outputs))
    onnxruntime, table = matmul_nbits(w), []
    for format, one_row_target in ONE_ROW_TARGETS.items():
        ours, theirs = jaxq.quantize(w, format, axis=0), qwix_quantize(w, format, 0)
        for rows in (1, 8, 256):
            x = jax.random.normal(jax.random.key(1), (rows, inputs))
            contenders = {
                "jaxq": compile_for(jaxq.matmul, x, ours),
                "dense": compile_for(jnp.matmul, x, w),
                "qwix": compile_for(qwix_matmul, x, theirs),
            }
            if format == "int4-g32":
                contenders["onnxruntime"] = functools.partial(onnxruntime, x)
            expected = x @ jaxq.dequantize(ours)
            for name in contenders.keys() - {"dense", "qwix"}:
                np.testing.assert_allclose(contenders[name](), expected, atol=1e-2, err_msg=name)
            ms = race(contenders, rounds if rows < 256 else max(rounds // 2, 1))
            cost = against(ms["jaxq"] / ms["dense"], at_most=one_row_target if rows == 1 else 1.15)
            speedup = against(ms["qwix"] / ms["jaxq"], at_least=8 if rows == 1 else None)
            times = [ms.get(name, "") for name in ("jaxq", "dense", "qwix", "onnxruntime")]
            table.append((format, rows, *times, cost, speedup))
    times = ("jaxq ms", "dense ms", "Qwix ms", "onnxruntime ms")
    headings = ("format", "rows", *times, "time / dense", "speed / Qwix")
    print_table(f"Rows times {inputs} x {outputs}", headings, table)
    time_int8_activations(w, rounds)


def time_int8_activations(w, rounds):
    x = jax.random.normal(jax.random.key(1), (256, len(w)))
    narrow = jaxq.with_qarrays(jnp.matmul, activations="int8")
    contenders = {
        "narrow": compile_for(narrow, x, jaxq.quantize(w, "int8", axis=0)),
        "dense": compile_for(jnp.matmul, x, w),
    }
    ms = race(contenders, rounds)
    cost = against(ms["narrow"] / ms["dense"], at_most=0.75)
    print(f"256 rows, int8 activations and weights: {ms['narrow']:.1f} ms, {cost} of dense")


if __name__ == "__main__":
    typer.run(main)
