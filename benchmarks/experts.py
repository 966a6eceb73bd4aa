"""`ragged_dot` with packed experts, beside multiplying by just the ones that were chosen."""

import jax
import numpy as np
import typer
from jax import lax
from measure import against, compile_for, print_table, race

import jaxq


def each_alone(rows, experts):
    return [x @ w for x, w in zip(rows, experts, strict=True)]


def main(
    format: str = "mxfp4",
    experts: int = 64,
    inputs: int = 2048,
    outputs: int = 1024,
    rounds: int = 1024,
):
    rng, table = np.random.default_rng(0), []
    floats = rng.standard_normal((experts, inputs, outputs), np.float32)
    w = jaxq.quantize(floats, format, axis=1)
    for tokens in (2, 64, 1024):
        x = jax.device_put(rng.standard_normal((tokens, inputs), np.float32))
        sizes = np.bincount(rng.integers(0, experts, tokens), minlength=experts).astype(np.int32)
        chosen, runs = np.flatnonzero(sizes), np.split(x, np.cumsum(sizes)[:-1])
        ragged = compile_for(jaxq.with_qarrays(lax.ragged_dot), x, w, jax.device_put(sizes))
        alone = compile_for(each_alone, [runs[e] for e in chosen], [w[e] for e in chosen])
        np.testing.assert_allclose(ragged(), np.concatenate(alone()), atol=1e-2)
        ours, least = race({"ragged": ragged, "alone": alone}, max(rounds // tokens, 9)).values()
        time, memory = {2: (1.5, 5), 1024: (1.2, None)}.get(tokens, (None, None))
        megabytes = against(ragged.temporary_mb, at_most=memory, unit="")
        table.append((tokens, ours, against(ours / least, at_most=time), megabytes))
    headings = "tokens", "ms", "time / the chosen experts alone", "temporary MB"
    print_table(f"{experts} experts of {inputs} x {outputs} in {format}", headings, table)


if __name__ == "__main__":
    typer.run(main)
