"""The time of a product with a learned table, as a ratio to int4's."""

import functools

import jax
import numpy as np
import typer
from measure import against, compile_for, print_table, race

import jaxq


def main(inputs: int = 4096, outputs: int = 8192, rounds: int = 31):
    rng = np.random.default_rng(0)
    w, rows = jax.device_put(rng.standard_normal((inputs, outputs), np.float32)), []
    names = ["int4", "lut4", "lut3", "lut8"]
    weights = {name: jaxq.quantize(w, f"{name}-g64-f16", axis=0) for name in names}
    for count in (1, 8, 256):
        x = jax.device_put(rng.standard_normal((count, inputs), np.float32))
        product = functools.partial(compile_for, jaxq.matmul, x)
        int4, lut4, *others = race({n: product(q) for n, q in weights.items()}, rounds).values()
        ratios = against(lut4 / int4, at_most=1.1), *(against(each / int4) for each in others)
        rows.append((count, int4, *ratios))
    print_table(f"{inputs} x {outputs}", ("rows", "int4 ms", *names[1:]), rows)


if __name__ == "__main__":
    typer.run(main)
