"""Times quantizing a float32 matrix, beside Qwix and a bare cast to int8."""

import functools

import jax
import typer
from measure import against, compile_for, print_table, race
from qwix_peer import qwix_quantize

import jaxq

SPEEDUP_TARGETS = {"mxfp4": 10, "nvfp4": 10, "int4-g32": 5, "mxfp8": 4, "int8": 0.8}


def main(size: int = 4096, rounds: int = 15):
    w = jax.random.normal(jax.random.key(0), (size, size))
    cast, rows = compile_for(lambda w: w.astype("int8"), w), []
    for format, target in SPEEDUP_TARGETS.items():
        for axis in (0, 1):
            contenders = {
                name: compile_for(functools.partial(quantize, format=format, axis=axis), w)
                for name, quantize in (("jaxq", jaxq.quantize), ("qwix", qwix_quantize))
            }
            ms = race({**contenders, "cast": cast}, rounds)
            speedup = against(ms["qwix"] / ms["jaxq"], at_least=target)
            cost = against(ms["jaxq"] / ms["cast"], at_most=3)
            rows.append((format, axis, *ms.values(), speedup, cost))
    headings = ("format", "axis", "jaxq ms", "Qwix ms", "cast ms", "speed / Qwix", "time / cast")
    print_table(f"Quantize {size} x {size} float32", headings, rows)


if __name__ == "__main__":
    typer.run(main)
