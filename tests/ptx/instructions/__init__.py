"""The instruction set. Each module maps its opcodes to functions from a Decoder to a Step."""

from tests.ptx.datatypes import is_float
from tests.ptx.decoder import Decoder, Step
from . import (
    access,
    asynchronous,
    bits,
    compare,
    convert,
    floating,
    integer,
    mma,
    move,
    synchronize,
)

_BY_OPCODE = {
    opcode: build
    for module in (access, asynchronous, bits, compare, convert, integer, mma, move, synchronize)
    for opcode, build in module.INSTRUCTIONS.items()
}


def decode(decoder: Decoder) -> Step:
    if decoder.opcode in floating.INSTRUCTIONS and is_float(decoder.type):
        build = floating.INSTRUCTIONS[decoder.opcode]
    else:
        build = _BY_OPCODE.get(decoder.opcode)
    decoder.require(build)
    step = build(decoder)
    decoder.require(not decoder.untaken)
    return step
