"""The dtypes that the API accepts, under the names that NumPy, CuPy and torch share."""

from qpack.format_spec.layouts.types.float8 import E4M3_DTYPE

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int64": 8, "uint8": 1}
# Only weights have this dtype.
ITEM_BYTES[E4M3_DTYPE] = 1
FLOATS = ("float32", "float16", "bfloat16")
INDICES = ("int32", "int64")
