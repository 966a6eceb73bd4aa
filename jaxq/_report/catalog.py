"""The formats and elements that there are, for `jaxq formats`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._formats.element import ELEMENTS
from jaxq._formats.format import FAMILIES, GRAMMAR, PRESETS, Format, aliases_of
from jaxq._ops.quantize import quantize
from jaxq._report.table import Table

_WEIGHT = (4096, 4096)
_COMMON = {
    "int8": "One scale for each channel",
    "fp8": "E4M3, one scale for each channel",
    "fp8-g128x128": "E4M3 in square blocks",
    "int4-g32-bf16": "Groups of 32; the fastest on a CPU",
    "int4-g128": "Groups of 128, for GPTQ",
    "uint4-g128-asym-f16": "With zero points, as in AWQ",
    "nf4-g64": "QLoRA's table",
    "lut4-g64-f16": "A table learned for each matrix",
}


def catalog() -> dict[str, Any]:
    presets = {name: f"Short for {spelled}" for name, spelled in PRESETS.items()}
    formats = [
        {"name": name, "bits_per_weight": _bits_per_weight(name), "about": about}
        for name, about in (_COMMON | presets).items()
    ]
    elements = [
        {"name": name, "bits": element.bits, "aliases": aliases_of(name)}
        for name, element in ELEMENTS.items()
    ]
    return {"formats": formats, "grammar": GRAMMAR, "elements": elements}


def catalog_text() -> str:
    known = catalog()
    formats = Table(
        ("format", "bits/weight", "about"),
        ["bits/weight"],
        [(f["name"], f"{f['bits_per_weight']:.2f}", f["about"]) for f in known["formats"]],
        [f"Bits include the scales of a {_WEIGHT[0]} x {_WEIGHT[1]} weight."],
    )
    others = [e for e in known["elements"] if e["name"][:-1] not in FAMILIES]
    families = [(f"{kind}1..{kind}8", "1..8", "") for kind in FAMILIES]
    elements = Table(
        ("element", "bits", "also called"),
        ["bits"],
        families + [(e["name"], str(e["bits"]), ", ".join(e["aliases"])) for e in others],
    )
    return f"{formats}\n\nOr write your own: {GRAMMAR}\n\n{elements}"


def _bits_per_weight(name: str) -> float:
    weight = jax.ShapeDtypeStruct(_WEIGHT, jnp.float32)
    q = jax.eval_shape(functools.partial(quantize, format=Format.parse(name)), weight)
    return 8 * q.nbytes / q.size
