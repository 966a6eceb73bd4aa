"""The kinds of number that a format can store, one row each."""

import dataclasses

from jaxq.dtypes._table import DType, FloatInfo, float_info

# The quantiles of a normal distribution from QLoRA (Dettmers et al., 2023), as float32.
NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Element:
    """A stored number: a float, an index into a table, or else an integer times `unit`."""

    name: str
    bits: int
    peak: float  # the value that a symmetric block's largest magnitude is scaled to
    values_dtype: DType  # the narrowest type that works in JAX and holds every value
    floating: FloatInfo | None = None
    table: tuple[float, ...] | None = None
    signed: bool = True
    unit: float = 1.0
    learned: bool = False  # a codebook: each matrix has a table of its own

    @property
    def is_looked_up(self) -> bool:
        return self.learned or self.table is not None

    @property
    def is_integer(self) -> bool:
        return self.floating is None and not self.is_looked_up and self.unit == 1

    @property
    def storage_dtype(self) -> DType:
        """FP8 is kept as bytes: on a CPU, XLA widens a whole FP8 array just to slice it."""
        is_int8 = self.bits == 8 and self.signed and self.floating is None
        return DType.INT8 if is_int8 else DType.UINT8

    @property
    def holds_nan(self) -> bool:
        return self.floating is not None and self.floating.nan_code is not None

    @property
    def lowest(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    @property
    def center(self) -> float:
        """The zero point of a symmetric block. One bit has no code to spare for zero."""
        if self.learned:
            return 0
        if self.bits == 1:
            return self.lowest + 0.5
        return 0 if self.signed else 1 << (self.bits - 1)


def _integer(bits: int, signed: bool) -> Element:
    prefix = "int" if signed else "uint"
    return Element(
        name=f"{prefix}{bits}",
        bits=bits,
        peak=max((1 << (bits - 1)) - 1, 0.5),
        values_dtype=DType(f"{prefix}{min(n for n in (2, 4, 8) if n >= bits)}"),
        signed=signed,
    )


def _float(dtype: DType) -> Element:
    info = float_info(dtype)
    return Element(
        name=dtype.value,
        bits=info.bits,
        peak=info.largest,
        values_dtype=DType.FLOAT8_E4M3FN if info.bits == 6 else dtype,  # FP6 arrays abort XLA
        floating=info,
    )


ELEMENTS = {
    element.name: element
    for element in (
        *(_integer(bits, signed) for signed in (True, False) for bits in range(1, 9)),
        _float(DType.FLOAT8_E4M3FN),
        _float(DType.FLOAT8_E5M2),
        _float(DType.FLOAT8_E4M3FNUZ),
        _float(DType.FLOAT8_E5M2FNUZ),
        _float(DType.FLOAT8_E3M4),
        _float(DType.FLOAT8_E4M3),
        _float(DType.FLOAT8_E4M3B11FNUZ),
        _float(DType.FLOAT6_E2M3FN),
        _float(DType.FLOAT6_E3M2FN),
        _float(DType.FLOAT4_E2M1FN),
        Element("nf4", 4, 1.0, DType.FLOAT32, table=NF4_VALUES),
        # The element of MXINT8: a byte in 64ths.
        Element("fixed8", 8, 127 / 64, DType.BFLOAT16, unit=1 / 64),
        *(
            Element(f"lut{n}", n, 1.0, DType.FLOAT32, signed=False, learned=True)
            for n in range(1, 9)
        ),
    )
}
