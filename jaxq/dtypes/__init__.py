"""The 30 element types: their names, sizes and identities, casting rules and encodings.

Every function takes a `DType`, its name, or a NumPy dtype or scalar type.
"""

from jaxq.dtypes._codec import decode, encode
from jaxq.dtypes._table import (
    DType,
    bit_width,
    can_cast,
    dtype_of,
    from_pjrt_buffer_type,
    is_boolean,
    is_floating_point,
    is_integral,
    is_signed_integral,
    is_unsigned_integral,
    promote_types,
    size_of,
    to_mlir_type,
    to_pjrt_buffer_type,
)

__all__ = [
    "DType",
    "bit_width",
    "can_cast",
    "decode",
    "dtype_of",
    "encode",
    "from_pjrt_buffer_type",
    "is_boolean",
    "is_floating_point",
    "is_integral",
    "is_signed_integral",
    "is_unsigned_integral",
    "promote_types",
    "size_of",
    "to_mlir_type",
    "to_pjrt_buffer_type",
]
