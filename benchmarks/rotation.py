"""What a rotation adds to the time of a product, and to that of quantizing."""

import functools

import jax
import numpy as np
import typer
from measure import against, compile_for, print_table, race

import jaxq


def main(inputs: int = 4096, outputs: int = 8192, rounds: int = 31):
    rng = np.random.default_rng(0)
    w, rows = jax.device_put(rng.standard_normal((inputs, outputs), np.float32)), []

    def add_row(work, format, make, target=None):
        times = race({name: make(name) for name in (format.rpartition("-h")[0], format)}, rounds)
        plain, rotated = times.values()
        rows.append((work, format, plain, rotated, against(rotated / plain, at_most=target)))

    def quantizing(format):
        return compile_for(functools.partial(jaxq.quantize, format=format, axis=0), w)

    def multiplying(x, activations, format):
        model = jaxq.with_qarrays(lambda w, x: x @ w, activations=activations)
        return compile_for(model, jaxq.quantize(w, format, axis=0), x)

    for format, rounded in [("int4-g128-h64", "int8-g128"), ("mxfp4-h32", "mxfp4")]:
        add_row("quantize", format, quantizing)
        for activations in (None, rounded):
            for count in (1, 8, 256):
                x = jax.device_put(rng.standard_normal((count, inputs), np.float32))
                work = f"{count} rows of {activations or 'float32'}"
                add_row(work, format, functools.partial(multiplying, x, activations), 1.1)
    print_table(
        f"{inputs} x {outputs}", ("work", "format", "plain ms", "rotated ms", "ratio"), rows
    )


if __name__ == "__main__":
    typer.run(main)
