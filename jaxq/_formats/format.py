"""`Format`, its grammar and its presets."""

import dataclasses
import difflib
import numbers
import re
from typing import Any

import numpy as np

from jaxq._formats.element import ELEMENTS, Element

# The first alias of a name is the one that `str(format)` prints.
_ELEMENT_ALIASES = {
    **dict.fromkeys(["fp8", "fp8e4m3", "fp8_e4m3", "fp8_e4m3fn"], "float8_e4m3fn"),
    **dict.fromkeys(["bf8", "bf8e5m2", "fp8_e5m2"], "float8_e5m2"),
    "fp6_e2m3": "float6_e2m3fn",
    "fp6_e3m2": "float6_e3m2fn",
    **dict.fromkeys(["fp4", "fp4_e2m1", "fp4_e2m1fn"], "float4_e2m1fn"),
}
_SCALE_ALIASES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "e4m3": "float8_e4m3fn",
    "e8m0": "float8_e8m0fnu",
}
_SHORT_ELEMENTS = {name: alias for alias, name in reversed(_ELEMENT_ALIASES.items())}
_SHORT_SCALES = {name: alias for alias, name in _SCALE_ALIASES.items()}
_ELEMENT_NAMES = {**{name: name for name in ELEMENTS}, **_ELEMENT_ALIASES, "i8": "int8"}

PRESETS = {
    "mxfp8": "fp8-g32-e8m0",
    "mxfp8_e4m3": "fp8-g32-e8m0",
    "mxfp8_e5m2": "bf8-g32-e8m0",
    "mxbfp8": "bf8-g32-e8m0",
    "mxfp6": "fp6_e2m3-g32-e8m0",
    "mxfp6_e2m3": "fp6_e2m3-g32-e8m0",
    "mxfp6_e3m2": "fp6_e3m2-g32-e8m0",
    "mxfp4": "fp4-g32-e8m0",
    "mxint8": "fixed8-g32-e8m0",
    "nvfp4": "fp4-g16-e4m3-2level",
}
_PRESET_NAMES = {spelled: name for name, spelled in reversed(PRESETS.items())}

_SYNTAX = re.compile(
    r"(?P<element>\w+)"
    r"(?:-(?:g(?P<along>\d{1,9})(?:x(?P<across>\d{1,9}))?|(?P<tensor>tensor)))?"
    rf"(?P<asym>-asym)?(?:-(?P<scale>{'|'.join(_SCALE_ALIASES)}))?(?P<two_level>-2level)?",
    re.ASCII,
)
FAMILIES = ("int", "uint", "lut")  # each has an element of every width from 1 to 8 bits
_ELEMENT_CHOICES = ", ".join(
    [f"{family}1..{family}8" for family in FAMILIES]
    + [_SHORT_ELEMENTS.get(name, name) for name in ELEMENTS if name[:-1] not in FAMILIES]
)
GRAMMAR = f"ELEMENT[-gN|-gNxM|-tensor][-asym][-{'|-'.join(_SCALE_ALIASES)}][-2level][-hN]"
_ROTATIONS = [2**n for n in range(1, 9)]
_GGUF_NAMES = (
    "GGUF's Q4_0, Q5_0 and Q8_0 are int4-g32-f16, int5-g32-f16 and int8-g32-f16, and its Q4_1 and "
    "Q5_1 are uint4-g32-asym-f16 and uint5-g32-asym-f16. jaxq makes no K-quants or I-quants"
)
_FORMAT_CHOICES = (
    f"use a preset ({', '.join(PRESETS)}) or {GRAMMAR}, where ELEMENT is one of {_ELEMENT_CHOICES}"
)


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """What the bits of a quantized array mean. It holds no shape and no algorithm.

    Attributes:
        element: The stored number, as a name, an alias or a dtype.
        block: How many values share a scale, along the contracted axis and across channels.
            0 means all, so the default is one scale per channel.
        asymmetric: Whether each block has its own zero point. For integers only.
        scale_dtype: float32, bfloat16, float16, float8_e4m3fn or float8_e8m0fnu.
        two_level: Whether a float32 scale for the whole tensor multiplies the E4M3 block scales.
        rotation: The size of the Hadamard matrix that rotates the values before they are stored,
            along the contracted axis, or 0 for none. It spreads outliers over their neighbours.

    >>> Format("int4", block=(32, 1), scale_dtype="bfloat16")
    Format.parse('int4-g32-bf16')
    >>> Format.parse("mxfp4") == Format.parse("fp4-g32-e8m0")
    True
    """

    element: str
    _: dataclasses.KW_ONLY
    block: tuple[int, int] = (0, 1)
    asymmetric: bool = False
    scale_dtype: str = "float32"
    two_level: bool = False
    rotation: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "element", _element_name(self.element))
        object.__setattr__(self, "block", _block(self.block))
        object.__setattr__(self, "scale_dtype", _scale_name(self.scale_dtype))
        object.__setattr__(self, "rotation", _rotation(self.rotation))
        if self.asymmetric and not element_of(self).is_integer:
            raise ValueError(
                f"format '{self}' is impossible: only integers have a zero point; "
                "drop -asym, or use int1..int8 or uint1..uint8"
            )
        if self.asymmetric and has_e8m0_scale(self):
            raise ValueError(
                f"format '{self}' is impossible: e8m0 scales are for symmetric blocks; "
                "drop -asym, or use f32, bf16, f16 or e4m3 scales"
            )
        if self.two_level and not has_e4m3_scale(self):
            raise ValueError(
                f"format '{self}' is impossible: a tensor scale goes with e4m3 block scales; "
                "end it with -e4m3-2level, or drop -2level"
            )

    @classmethod
    def parse(cls, text: "str | Format") -> "Format":
        """Reads a format string, whatever its case. A `Format` is returned as it is."""
        if isinstance(text, Format):
            return text
        if not isinstance(text, str):
            raise TypeError(f"a format is a Format or a string such as 'int4-g32', got {text!r}")
        name = text.strip().lower()
        if rotated := re.fullmatch(r"(.*)-h([1-9]\d{0,8})", name, re.ASCII):
            name = rotated[1]
        match = _SYNTAX.fullmatch(PRESETS.get(name, name))
        if not match or match["element"] not in _ELEMENT_NAMES:
            near = difflib.get_close_matches(name, [*PRESETS, *_ELEMENT_NAMES], n=1, cutoff=0.75)
            hint = f" (did you mean {near[0]!r}?)" if near else ""
            if re.fullmatch(r"i?q\d(_\w+)?", name):
                raise ValueError(f"unknown format {text!r}; {_GGUF_NAMES}")
            raise ValueError(f"unknown format {text!r}{hint}; {_FORMAT_CHOICES}")
        return cls(
            match["element"],
            block=(int(match["along"] or 0), 0 if match["tensor"] else int(match["across"] or 1)),
            asymmetric=bool(match["asym"]),
            scale_dtype=match["scale"] or "f32",
            two_level=bool(match["two_level"]),
            rotation=int(rotated[2]) if rotated else 0,
        )

    def __str__(self) -> str:
        along, across = self.block
        group = f"g{along}" if across == 1 else f"g{along}x{across}"
        parts = (
            _SHORT_ELEMENTS.get(self.element, self.element),
            {(0, 1): "", (0, 0): "tensor"}.get(self.block, group),
            "asym" if self.asymmetric else "",
            "" if self.scale_dtype == "float32" else _SHORT_SCALES[self.scale_dtype],
            "2level" if self.two_level else "",
        )
        spelled = "-".join(filter(None, parts))
        return _PRESET_NAMES.get(spelled, spelled) + (f"-h{self.rotation}" if self.rotation else "")

    def __repr__(self) -> str:
        return f"Format.parse('{self}')"


def element_of(format: Format) -> Element:
    return ELEMENTS[format.element]


def without_rotation(format: Format) -> Format:
    return dataclasses.replace(format, rotation=0)


def aliases_of(element: str) -> list[str]:
    return [alias for alias, name in _ELEMENT_NAMES.items() if name == element != alias]


def has_e8m0_scale(format: Format) -> bool:
    return format.scale_dtype == "float8_e8m0fnu"


def has_e4m3_scale(format: Format) -> bool:
    return format.scale_dtype == "float8_e4m3fn"


def is_mx(format: Format) -> bool:
    return has_e8m0_scale(format) and str(format) in PRESETS


def _name_of(dtype: Any) -> str:
    return dtype.strip().lower() if isinstance(dtype, str) else np.dtype(dtype).name


def _element_name(element: Any) -> str:
    name = _name_of(element)
    if name not in _ELEMENT_NAMES:
        raise ValueError(
            f"unknown element {name!r}; choose from {_ELEMENT_CHOICES}, "
            "or give a whole format string to Format.parse"
        )
    return _ELEMENT_NAMES[name]


def _scale_name(scale_dtype: Any) -> str:
    name = _name_of(scale_dtype)
    name = _SCALE_ALIASES.get(name, name)
    if name not in _SHORT_SCALES:
        raise ValueError(f"unknown scale_dtype {name!r}; choose from {', '.join(_SHORT_SCALES)}")
    return name


def _rotation(size: Any) -> int:
    if not isinstance(size, numbers.Integral) or size not in (0, *_ROTATIONS):
        raise ValueError(
            f"a rotation is a power of two from 2 to {_ROTATIONS[-1]}, as in -h32; got {size!r}"
        )
    return int(size)


def _block(block: Any) -> tuple[int, int]:
    match block:
        case (numbers.Integral() as along, numbers.Integral() as across) if min(block) >= 0:
            return int(along), int(across)
    raise ValueError(
        f"block must be two counts, (along, across), with 0 for a whole axis; got {block!r}. "
        "Groups of 32 are block=(32, 1)"
    )
