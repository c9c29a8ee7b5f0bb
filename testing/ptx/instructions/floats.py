"""Floating-point arithmetic, rounded to nearest; conversions; and comparisons of all types."""

from testing.ptx.datatypes import is_float, kind_of
from testing.ptx.decoder import Decoder, Operation

ARITY = {
    **dict.fromkeys(("neg", "abs", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "copysign"), 2),
    **dict.fromkeys(("fma", "mad"), 3),
}
# `Rounding` in core/floats.h.
_ROUNDINGS = [None, "rni", "rzi", "rmi", "rpi"]
_SATURATES = 8

_LESS = 1
_EQUAL = 2
_GREATER = 4
_UNORDERED = 8
_ORDERED = {"lt": _LESS, "eq": _EQUAL, "gt": _GREATER, "ne": _LESS | _GREATER}
_ORDERED |= {"le": _LESS | _EQUAL, "ge": _GREATER | _EQUAL}
_OF_INTEGERS = _ORDERED | {"lo": _LESS, "ls": _ORDERED["le"], "hi": _GREATER, "hs": _ORDERED["ge"]}
_OF_FLOATS = _ORDERED | {f"{name}u": accepted | _UNORDERED for name, accepted in _ORDERED.items()}
_OF_FLOATS |= {"nan": _UNORDERED, "num": _LESS | _EQUAL | _GREATER}
_TRUTH_TABLES = {"and": 0b1000, "or": 0b1110, "xor": 0b0110}
_TRUE = {"pred": 1, "u32": -1, "s32": -1, "f32": 0x3F800000}


def arithmetic(decoder: Decoder) -> Operation:
    type_name = decoder.type
    arity = ARITY[decoder.opcode]
    decoder.take("rn", "approx", "full")
    flush = type_name == "f32" and bool(decoder.take("ftz"))
    # There is nothing wider than f64 to fuse in.
    decoder.require(len(decoder.operands) == 1 + arity and (arity < 3 or type_name != "f64"))
    target = decoder.target(decoder.operands[0], type_name, flush)
    sources = [decoder.source(operand, type_name, flush) for operand in decoder.operands[1:]]
    name = "fma" if arity == 3 else decoder.opcode
    return decoder.emit(f"{name}.f", [target], sources, type_name.endswith("x2"))


def convert(decoder: Decoder) -> Operation:
    decoder.require(len(decoder.types) == 2)
    to, given = decoder.types
    if to.endswith("x2"):
        decoder.require(given == "f32" and decoder.take("rn"))
        return decoder.compute("cvt.pair", to, given, given)
    if not is_float(given) and not is_float(to):
        return decoder.compute("mov", to, given)
    flush = bool(decoder.take("ftz"))
    option = 0
    decoder.take("rn")
    if is_float(given):
        option = _ROUNDINGS.index(decoder.take(*_ROUNDINGS[1:]))
        if decoder.take("sat") and is_float(to):
            option += _SATURATES
    target, source = decoder.operands
    ends = [decoder.target(target, to, flush)], [decoder.source(source, given, flush)]
    return decoder.emit(f"cvt.{kind_of(to)}.{kind_of(given)}", *ends, option)


def compare(decoder: Decoder) -> Operation:
    """setp and set, with the optional last step of `setp.lt.and.s32 p, a, b, q`."""
    result, type_name = decoder.types if decoder.opcode == "set" else ("pred", decoder.type)
    relations = _OF_FLOATS if is_float(type_name) else _OF_INTEGERS
    accepted = relations.get(decoder.take(*relations))
    combination = decoder.take(*_TRUTH_TABLES)
    decoder.require(accepted and result in _TRUE and not type_name.endswith("x2"))
    flush = type_name == "f32" and bool(decoder.take("ftz"))
    first = decoder.operands[0]
    registers = first if isinstance(first, list) else [first]
    targets = [decoder.target(register, result) for register in registers]
    sources = [
        *(decoder.source(operand, type_name, flush) for operand in decoder.operands[1:3]),
        decoder.source(decoder.operands[3] if combination else True, "pred"),
        decoder.source(_TRUTH_TABLES[combination or "and"], "u64"),
        decoder.source(_TRUE[result], "u64"),
    ]
    return decoder.emit(f"compare.{kind_of(type_name)}", targets, sources, accepted)


INSTRUCTIONS = {"cvt": convert, "setp": compare, "set": compare}
