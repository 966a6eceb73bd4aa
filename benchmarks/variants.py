"""Products that should cost about what the plain one does, beside it."""

import jax.numpy as jnp
import numpy as np
import typer
from measure import against, compile_for, print_table, race, use_instruction_set

import jaxq

PLAIN, TARGET = "int4-g32-bf16", 1.3
# The format, the weight's dtype, the activations' format, and the counts of rows.
VARIANTS = [
    (PLAIN, "bfloat16", None, [1]),
    ("mxfp4", "float32", "int8-g32", [1, 256]),
    ("nvfp4", "float32", "int8-g32", [1, 256]),
    ("lut4-g32-bf16", "float32", "int8-g32", [1, 256]),
]


def main(size: int = 4096, rounds: int = 15, instruction_set: str | None = None):
    name, rng, table = use_instruction_set(instruction_set), np.random.default_rng(0), []
    w = jnp.asarray(rng.standard_normal((size, size), np.float32))
    for format, dtype, activations, counts in VARIANTS:
        for count in counts:
            x, cells = jnp.asarray(rng.standard_normal((count, size), np.float32)), []
            for axis in (0, 1):
                fn = jaxq.with_qarrays(
                    lambda x, w, axis=axis: jnp.tensordot(x, w, (1, axis)), activations=activations
                )
                pair = (w.astype(dtype), format), (w, PLAIN)
                runs = (compile_for(fn, x, jaxq.quantize(*each, axis=axis)) for each in pair)
                ours, plain = race(dict(enumerate(runs)), rounds).values()
                cells += [ours, against(ours / plain, at_most=TARGET)]
            table.append((f"{format} of {dtype}", activations or "float32", count, *cells))
    layouts = "inputs x outputs, ms", "time / plain", "outputs x inputs, ms", "time / plain"
    print_table(f"Beside {PLAIN}, with {name}", ("weight", "activations", "rows", *layouts), table)


if __name__ == "__main__":
    typer.run(main)
