"""The instruction set. Each module maps its opcodes to functions from a Decoder to an Operation."""

from testing.ptx.datatypes import is_float
from testing.ptx.decoder import Decoder, Operation
from . import accesses, collectives, floats, integers

_BY_OPCODE = integers.INSTRUCTIONS | floats.INSTRUCTIONS | accesses.INSTRUCTIONS
_BY_OPCODE |= collectives.INSTRUCTIONS


def decode(decoder: Decoder) -> Operation:
    if decoder.opcode in floats.ARITY and is_float(decoder.type):
        build = floats.arithmetic
    else:
        build = _BY_OPCODE.get(decoder.opcode)
    decoder.require(build)
    operation = build(decoder)
    decoder.require(not decoder.untaken)
    return operation
