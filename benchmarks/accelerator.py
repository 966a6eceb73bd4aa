"""Checks the bits that a GPU or TPU computes, then times the kernels beside XLA and Qwix.

On a CPU the kernels are interpreted at small sizes, and their times mean nothing.
"""

import functools
import importlib.util
import warnings

import jax
import jax.numpy as jnp
import typer
from measure import CONSOLE, against, compile_for, print_table
from rich import progress

import jaxq
from jaxq._tuning import bits, mx_reference
from jaxq._tuning.timing import race

# (format, shape with the blocked axis last, blocked axis, dtype).
BIT_CASES = [
    (format, *case)
    for format in mx_reference.ELEMENTS
    for case in [((512, 256), 0, jnp.float32), ((512, 256), 1, jnp.bfloat16)]
] + [(name, (70, 1001), axis, jnp.float32) for name in ("mxfp4", "mxfp6") for axis in (0, 1)]
MATMUL_FORMATS = ("mxfp4", "nvfp4", "int4-g128-bf16")
MATMUL_TARGETS = {1: {"at_least": 3}, 16: {"at_least": 3}, 4096: {"at_least": 0.8}}
track = functools.partial(progress.track, console=CONSOLE, transient=True)


def implementations():
    try:
        jaxq.quantize(jnp.ones(32), "mxfp4", implementation="pallas")
    except ValueError as error:
        print(error)
        return ["xla"]
    return ["xla", "pallas"]


def check_bits(names, cases):
    """More cases than `jaxq doctor` has time for."""
    checks = [bits.check_mx(name, *case) for case in track(cases, "Bits") for name in names]
    checks.append(bits.check_division("int8"))
    print_table("Values that differ from NumPy", bits.Check._fields, checks)
    return all(check.wrong == 0 for check in checks)


def time_quantize(names, qwix, size, formats, timer):
    x, table = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16), []
    for format, axis in track([(f, a) for f in formats for a in (1, 0)], "Quantize"):
        quantize = functools.partial(jaxq.quantize, format=format, axis=axis)
        contenders = {"copy": compile_for(jnp.negative, x)}
        for name in names:
            contenders[name] = compile_for(functools.partial(quantize, implementation=name), x)
        if qwix:
            peer = functools.partial(qwix.qwix_quantize, format=format, axis=axis)
            contenders["Qwix"] = compile_for(peer, x)
        ms, moved = timer(contenders), x.nbytes + jax.eval_shape(quantize, x).nbytes
        for name, time in ms.items():
            rate = (2 * x.nbytes if name == "copy" else moved) / time / 1e6
            share = rate / (2 * x.nbytes / ms["copy"] / 1e6)
            share = against(share, at_least=0.85 if name == "pallas" else None)
            table.append((format, axis, name, f"{time:.3f}", rate, share))
    headings = ("format", "axis", "by", "ms", "GB/s", "bandwidth / copy")
    print_table(f"Quantize {size} x {size} bfloat16", headings, table)


def time_matmul(names, qwix, shape, formats, row_counts, timer):
    """Also checks each product against the dense one, and returns whether all agreed."""
    w, table, agreed = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16), [], True
    for format in track(formats, "Multiply"):
        q = jaxq.quantize(w, format, axis=0)
        dense = jaxq.dequantize(q)
        theirs = qwix.qwix_quantize(w, format, 0) if qwix else None
        for rows in row_counts:
            x = jax.random.normal(jax.random.key(1), (rows, shape[0]), jnp.bfloat16)
            contenders = {"dense": compile_for(jnp.matmul, x, dense)}
            for name in names:
                product = functools.partial(jaxq.matmul, implementation=name)
                contenders[name] = compile_for(product, x, q)
            if qwix:
                contenders["Qwix"] = compile_for(qwix.qwix_matmul, x, theirs)
            ms, expected = timer(contenders), contenders["dense"]()
            for name, time in ms.items():
                error = float(jnp.abs(contenders[name]() - expected).max() / abs(expected).max())
                agreed &= name not in names or error < 0.02
                target = MATMUL_TARGETS.get(rows, {}) if name == "pallas" else {}
                rate = (w if name == "dense" else q).nbytes / time / 1e6
                figures = f"{time:.3f}", rate, against(ms["dense"] / time, **target)
                table.append(
                    (format, rows, name, *figures, "" if name == "Qwix" else f"{error:.0e}")
                )
    headings = ("format", "rows", "by", "ms", "weight GB/s", "speed / dense", "error")
    print_table(f"Rows times {shape[0]} x {shape[1]} bfloat16", headings, table)
    return agreed


def main(quick: bool = typer.Option(False, help="Run one case of each kind.")):
    warnings.filterwarnings("ignore", ".*Triton", DeprecationWarning)
    small, names = jax.default_backend() == "cpu", implementations()
    qwix = importlib.import_module("qwix_peer") if importlib.util.find_spec("qwix") else None
    timer = functools.partial(race, rounds=1 if small else 5)
    some = slice(1 if quick else None)
    size, shape = (256, (256, 512)) if small else (16384, (8192, 28672))

    exact = check_bits(names, BIT_CASES[some])
    time_quantize(names, qwix, size, ["mxfp4", "mxfp8"][some], timer)
    row_counts = [1, 16, 128 if small else 4096][some]
    agreed = time_matmul(names, qwix, shape, MATMUL_FORMATS[some], row_counts, timer)
    if not (exact and agreed):
        raise SystemExit("This device gave wrong results: see the tables above.")


if __name__ == "__main__":
    typer.run(main)
