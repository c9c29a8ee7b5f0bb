"""Integer arithmetic."""

import numpy as np

from tests.ptx.datatypes import DTYPES, bit_width, unsigned
from tests.ptx.decoder import Decoder, Step

_SIGN_BLIND = {"add": np.add, "sub": np.subtract, "neg": np.negative}
_SIGN_AWARE = {
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    # PTX truncates toward zero, where NumPy's // rounds down.
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
}


def elementwise(decoder: Decoder) -> Step:
    if decoder.opcode in _SIGN_BLIND:
        function, type_name = _SIGN_BLIND[decoder.opcode], unsigned(decoder.type)
    else:
        function, type_name = _SIGN_AWARE[decoder.opcode], decoder.type
    arity = 1 if decoder.opcode in ("neg", "abs") else 2
    return decoder.compute(function, type_name, *[type_name] * arity)


def multiply(decoder: Decoder) -> Step:
    part = decoder.take("lo", "hi", "wide")
    decoder.require(part)
    source = result = unsigned(decoder.type) if part == "lo" else decoder.type
    if part == "lo":
        product = np.multiply
    elif part == "wide":
        result = _doubled(source)
        product = _wide_product(source)
    else:
        product = _high_product(source)
    if decoder.opcode == "mul":
        return decoder.compute(product, result, source, source)
    return decoder.compute(lambda a, b, c: product(a, b) + c, result, source, source, result)


def dot_product_of_bytes(decoder: Decoder) -> Step:
    a_byte, b_byte = (DTYPES[f"{type_name[0]}8"] for type_name in decoder.types)

    def dot(a, b, c):
        products = a.view(a_byte).astype(np.int32) * b.view(b_byte)
        return c + products[0::4] + products[1::4] + products[2::4] + products[3::4]

    return decoder.compute(dot, "s32", "b32", "b32", "s32")


def _doubled(type_name: str) -> str:
    return f"{type_name[0]}{2 * bit_width(type_name)}"


def _wide_product(type_name: str):
    wide = DTYPES[_doubled(type_name)]
    return lambda a, b: a.astype(wide) * b.astype(wide)


def _high_product(type_name: str):
    bits, dtype = bit_width(type_name), DTYPES[type_name]
    if bits == 64:
        # NumPy has nothing wider, and Python's integers are fast enough for so rare a case.
        return lambda a, b: (a.astype(object) * b.astype(object) >> 64).astype(dtype)
    wide_product = _wide_product(type_name)
    return lambda a, b: (wide_product(a, b) >> bits).astype(dtype)


INSTRUCTIONS = {
    **dict.fromkeys([*_SIGN_BLIND, *_SIGN_AWARE], elementwise),
    "mul": multiply,
    "mad": multiply,
    "dp4a": dot_product_of_bytes,
}
