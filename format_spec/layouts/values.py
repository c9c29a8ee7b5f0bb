"""The formula that turns one weight's fields into its value, for showing to a person."""

import numpy as np

# Which fields are fp16, and which are two's complement.
_HALF_FIELDS = {"d", "dmin", "m"}
_SIGNED_FIELDS = {("Q6_K", "scale"), ("Q8_0", "q")}

FORMULAS = {
    "Q4_K": "d * scale * q - dmin * min",
    "Q5_K": "d * scale * q - dmin * min",
    "Q6_K": "d * scale * (q - 32)",
    "Q4_0": "d * (q - 8)",
    "Q5_0": "d * (q - 16)",
    "Q5_1": "d * q + m",
    "Q8_0": "d * q",
}


def field_value(type_name: str, field: str, bits: int) -> float | int:
    if field in _HALF_FIELDS:
        return float(np.uint16(bits).view(np.float16))
    return int(np.uint8(bits).view(np.int8)) if (type_name, field) in _SIGNED_FIELDS else bits
