"""Looks for cliffs: products of many kinds, each beside the float product in the same dtype.

Each case changes one or two things in a plain product, and runs with every count of rows.
"""

import dataclasses
import itertools
import math
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import typer
from jax import lax
from measure import against, compile_for, print_table, race, use_instruction_set

import jaxq

TARGET = 1.1
FORMATS = [
    *("int8", "fp8", "mxfp8", "mxfp6", "int5-g32", "int4-g32-bf16", "uint4-g128-asym-f16"),
    *("nf4-g64", "lut4-g64-f16", "mxfp4", "nvfp4", "int4-g128-h64", "int3-g32", "int2-g32"),
]


@dataclasses.dataclass(frozen=True)
class Case:
    form: str = "inputs x outputs"
    format: str = "int4-g32-bf16"
    weight: str = "float32"
    rows: str = "float32"
    activations: str | None = None
    backward: bool = False
    act_order: bool = False

    def __str__(self):
        changed = (f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return ", ".join(f"{name}={getattr(self, name)}" for name in changed) or "plain"


def by_expert(x, w):
    return lax.ragged_dot(x, w, jnp.bincount(jnp.arange(len(x)) % len(w), length=len(w)))


def forms(n):
    """The weight's shape and contracted axes, the length of a row, and the product."""

    def heads(size):
        def product(x, w):
            return jnp.tensordot(x.reshape(len(x), -1, size), w, 2)

        return (n // size, size, n), (0, 1), n // size * size, product

    def convolution(window, features, groups):
        def product(x, w):
            options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
            image = x.reshape(1, math.gcd(len(x), 16), -1, features)
            return lax.conv_general_dilated(image, w, (1, 1), "SAME", **options)

        return (window, window, features // groups, features), (0, 1, 2), features, product

    return {
        "inputs x outputs": ((n, n), 0, n, jnp.matmul),
        "outputs x inputs": ((n, n), 1, n, lambda x, w: x @ w.T),
        "stack": ((4, n, n // 4), 1, n, lambda x, w: lax.map(lambda layer: x @ layer, w)),
        "experts": ((8, n, n // 2), 1, n, by_expert),
        "heads of 80": heads(80),
        "heads of 96": heads(96),
        "pointwise convolution": convolution(1, n, 1),
        "3 x 3 convolution": convolution(3, n // 4, 1),
        "depthwise convolution": convolution(3, n, n),
    }


def cases():
    dtypes = [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]
    for format, (weight, rows) in itertools.product(FORMATS, dtypes):
        yield Case(format=format, weight=weight, rows=rows)
    for format in FORMATS:
        yield Case(format=format, activations="int8-g32")
        yield Case("outputs x inputs", format)
        yield Case(format=format, backward=True)
    for form, backward in itertools.product(list(forms(1))[2:], (False, True)):
        yield Case(form, backward=backward)
        formats = ("int8", "int8") if "convolution" in form else ("int4-g64-bf16", "int8-g32")
        yield Case(form, formats[0], activations=formats[1], backward=backward)
    for form, backward in itertools.product(
        ["inputs x outputs", "stack", "experts"], (False, True)
    ):
        yield Case(form, backward=backward, act_order=True)


def in_act_order(q, rng):
    """The same codes, with each matrix's blocks scattered as GPTQ leaves them."""
    if q.ndim > 2:
        return jaxq.rearrange(jnp.stack)([in_act_order(q[i], rng) for i in range(q.shape[0])])
    groups = rng.permutation(q.shape[0]) // q.block_shape[0]
    return jaxq.QArray.from_parts(q.values, q.scale, q.format, axis=0, group_index=groups)


def ratios(case, size, counts, rounds):
    shape, axis, length, product = forms(size)[case.form]
    rng = np.random.default_rng(0)
    w = jnp.asarray(rng.standard_normal(shape, np.float32), case.weight)
    q = jaxq.quantize(w, case.format, axis=axis)
    q = in_act_order(q, rng) if case.act_order else q
    fns = jaxq.with_qarrays(product, activations=case.activations), product
    if case.backward:
        fns = [jax.grad(lambda x, w, fn=fn: (fn(x, w) ** 2).sum()) for fn in fns]
    for count in counts:
        x = jnp.asarray(rng.standard_normal((count, length), np.float32), case.rows)
        both = compile_for(fns[0], x, q), compile_for(fns[1], x, w.astype(case.rows))
        ours, floats = race(dict(enumerate(both)), rounds).values()
        yield ours / floats, count, ours, both[0].temporary_mb


def main(
    size: int = 2048,
    rows: Annotated[list[int], typer.Option()] = (1, 4, 32, 512),
    rounds: int = 5,
    worst: int = 25,
    only: Annotated[str, typer.Option(help="Text in the names of the cases to run.")] = "",
    instruction_set: str | None = None,
):
    name, cells = use_instruction_set(instruction_set), []
    for case in (case for case in cases() if only in str(case)):
        cells += [(*cell, str(case)) for cell in ratios(case, size, rows, rounds)]
    table = [
        (case, count, ms, against(ratio, at_most=TARGET), megabytes)
        for ratio, count, ms, megabytes, case in sorted(cells, reverse=True)[:worst]
    ]
    over = sum(cell[0] > TARGET for cell in cells)
    title = f"The worst of {len(cells)} cells, of which {over} miss the target, with {name}"
    print_table(title, ("case", "rows", "ms", "time / floats", "temporary MB"), table)


if __name__ == "__main__":
    typer.run(main)
