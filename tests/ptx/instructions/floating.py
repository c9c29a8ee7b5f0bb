"""Floating-point arithmetic, rounded to nearest."""

import numpy as np

from tests.ptx.datatypes import DTYPES, HALF_VALUES, flush_subnormals, round_to_half
from tests.ptx.decoder import Decoder, Step


def _fused_multiply_add(a, b, c):
    # The product is exact in float64. Rounding the sum to float64 first can change a float32
    # result only by landing exactly on a tie: once in about 2**29, by one unit in the last place.
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)


def _minimum(a, b):
    """A NaN loses, and -0 is less than +0."""
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.fmin(a, b)))


# For each opcode, its function and the number of its inputs.
_OPERATIONS = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (_fused_multiply_add, 3),
    "mad": (_fused_multiply_add, 3),
    "min": (_minimum, 2),
    "max": (lambda a, b: -_minimum(-a, -b), 2),
    "copysign": (lambda sign, magnitude: np.copysign(magnitude, sign), 2),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda a: 1 / np.sqrt(a), 1),
    "ex2": (np.exp2, 1),
    "lg2": (np.log2, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tanh": (np.tanh, 1),
}


def arithmetic(decoder: Decoder) -> Step:
    function, arity = _OPERATIONS[decoder.opcode]
    decoder.take("rn", "approx", "full")
    if decoder.type == "f32":
        return _single_precision(decoder, function, arity)
    if decoder.type == "f64":
        decoder.require(function is not _fused_multiply_add)  # There is nothing wider to fuse in.
        return decoder.compute(function, "f64", *["f64"] * arity)
    return _half_precision(decoder, function, arity)


def _single_precision(decoder: Decoder, function, arity: int) -> Step:
    flush = bool(decoder.take("ftz"))
    decoder.require(len(decoder.operands) == 1 + arity)

    def rounded(*values):
        result = function(*values).astype(np.float32, copy=False)
        return flush_subnormals(result) if flush else result

    readers = [decoder.reader(operand, "f32", flush) for operand in decoder.operands[1:]]
    return decoder.compute(rounded, "f32", *readers)


def _half_precision(decoder: Decoder, function, arity: int) -> Step:
    """A pair of halves is just an array of twice the length."""
    element, dtype = decoder.type.removesuffix("x2"), DTYPES[decoder.type]
    table = HALF_VALUES[element]

    def rounded(*values):
        result = function(*[table.take(bits.view(np.uint16)) for bits in values])
        return round_to_half(result, element).view(dtype)

    return decoder.compute(rounded, decoder.type, *[decoder.type] * arity)


INSTRUCTIONS = dict.fromkeys(_OPERATIONS, arithmetic)
