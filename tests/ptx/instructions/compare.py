"""Comparisons and selection."""

import numpy as np

from tests.ptx.datatypes import DTYPES, HALF_VALUES, is_float
from tests.ptx.decoder import Decoder, Reader, Step
from .bits import LOGIC

_COMMON = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER = {
    **_COMMON,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
# The forms that end in "u" are true for a NaN, and the plain ones are false.
_FLOAT = {
    **_COMMON,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}


def set_predicate(decoder: Decoder) -> Step:
    compare = _comparison(decoder, decoder.type)
    combine = _combination(decoder)
    if not isinstance(decoder.operands[0], list):
        write = decoder.writer(decoder.operands[0], "pred")
        return lambda batch: write(batch, combine(batch.registers, compare(batch.registers)))

    write, write_opposite = (decoder.writer(operand, "pred") for operand in decoder.operands[0])

    def set_both(batch):
        outcome = compare(batch.registers)
        plain, opposite = combine(batch.registers, outcome), combine(batch.registers, ~outcome)
        write(batch, plain)
        write_opposite(batch, opposite)

    return set_both


def set_value(decoder: Decoder) -> Step:
    result_type, source_type = decoder.types
    decoder.require(result_type in ("u32", "s32", "f32"))
    compare, combine = _comparison(decoder, source_type), _combination(decoder)
    true = np.array(1 if result_type == "f32" else -1).astype(DTYPES[result_type])
    write = decoder.writer(decoder.operands[0], result_type)
    return lambda batch: write(batch, combine(batch.registers, compare(batch.registers)) * true)


def select(decoder: Decoder) -> Step:
    choices = [decoder.lenient_reader(operand, decoder.type) for operand in decoder.operands[1:3]]
    return decoder.apply(
        np.where, decoder.type, decoder.reader(decoder.operands[3], "pred"), *choices
    )


def _comparison(decoder: Decoder, type_name: str) -> Reader:
    functions = _FLOAT if is_float(type_name) else _INTEGER
    function = functions.get(decoder.take(*functions))
    decoder.require(function and not type_name.endswith("x2"))
    flush = type_name == "f32" and bool(decoder.take("ftz"))
    a, b = (decoder.reader(operand, type_name, flush) for operand in decoder.operands[1:3])
    if type_name in HALF_VALUES:
        table = HALF_VALUES[type_name]
        return lambda registers: function(table[a(registers)], table[b(registers)])
    return lambda registers: function(a(registers), b(registers))


def _combination(decoder: Decoder):
    """The optional last step, as in `setp.lt.and.s32 p, a, b, q`."""
    name = decoder.take(*LOGIC)
    if not name:
        return lambda registers, outcome: outcome
    other = decoder.reader(decoder.operands[3], "pred")
    return lambda registers, outcome: LOGIC[name](outcome, other(registers))


INSTRUCTIONS = {"setp": set_predicate, "set": set_value, "selp": select}
