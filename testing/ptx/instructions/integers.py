"""Integer arithmetic, bit operations and moves."""

from testing.ptx.datatypes import bit_width, kind_of
from testing.ptx.decoder import Decoder, Operation
from testing.ptx.layout import WINDOWS

_SIGN_AWARE = ("min", "max", "div", "rem", "shr", "bfe")


def _name(decoder: Decoder) -> str:
    if decoder.opcode in _SIGN_AWARE:
        return f"{decoder.opcode}.{kind_of(decoder.type)}"
    return decoder.opcode


def _form(*sources: str, result: str = "", lenient=()):
    """An instruction whose operands have these types. "" stands for the instruction's own."""

    def build(decoder: Decoder) -> Operation:
        types = (name or decoder.type for name in (result, *sources))
        return decoder.compute(_name(decoder), *types, lenient=lenient)

    return build


def multiply(decoder: Decoder) -> Operation:
    decoder.require(part := decoder.take("lo", "hi", "wide"))
    source = decoder.type
    bits = bit_width(decoder.type)
    result = f"{source[0]}{2 * bits}" if part == "wide" else source
    name, extra = (f"mad_high.{kind_of(source)}", [bits]) if part == "hi" else ("mad", [])
    if decoder.opcode == "mul":
        return decoder.compute(name, result, source, source, extra=[0, *extra])
    return decoder.compute(name, result, source, source, result, extra=extra)


def dot_product_of_bytes(decoder: Decoder) -> Operation:
    signs = sum(0x80 << 8 * index for index, name in enumerate(decoder.types) if name[0] == "s")
    return decoder.compute("dp4a", "s32", "b32", "b32", "s32", extra=[signs])


def funnel_shift(decoder: Decoder) -> Operation:
    name = f"shf.{decoder.take('l', 'r')}.{decoder.take('wrap', 'clamp')}"
    return decoder.compute(name, "b32", "b32", "b32", "u32")


def leading_zeros(decoder: Decoder) -> Operation:
    return decoder.compute("clz", "u32", decoder.type, extra=[bit_width(decoder.type)])


def move(decoder: Decoder) -> Operation:
    target, source = decoder.operands
    parts = next((operand for operand in decoder.operands if isinstance(operand, list)), None)
    if parts is None:
        return decoder.compute("mov", decoder.type, decoder.type)
    part_type = f"b{bit_width(decoder.type) // len(parts)}"
    if parts is source:
        sources = [decoder.source(part, part_type, lenient=True) for part in parts]
        return decoder.emit("pack", [decoder.target(target, decoder.type)], sources)
    targets = [decoder.target(part, part_type) for part in parts]
    return decoder.emit("unpack", targets, [decoder.source(source, decoder.type)])


def convert_address(decoder: Decoder) -> Operation:
    space = decoder.take(*WINDOWS, "const")
    decoder.require(space and decoder.type == "u64")
    window = WINDOWS.get(space, 0)  # Constants are kept in global memory.
    return decoder.compute("sub" if decoder.take("to") else "add", "u64", "u64", extra=[window])


INSTRUCTIONS = {
    **dict.fromkeys(("add", "sub", "min", "max", "div", "rem", "and", "or", "xor"), _form("", "")),
    **dict.fromkeys(("neg", "abs", "not"), _form("")),
    **dict.fromkeys(("shl", "shr"), _form("", "u32")),
    "lop3": _form("", "", "", "u8"),
    "bfe": _form("", "u8", "u8"),
    "bfi": _form("", "", "u8", "u8", lenient=(0, 1)),
    "prmt": _form("", "", "", lenient=(0, 1)),
    "selp": _form("", "", "pred", lenient=(0, 1)),
    "popc": _form("", result="u32"),
    "clz": leading_zeros,
    "mul": multiply,
    "mad": multiply,
    "dp4a": dot_product_of_bytes,
    "shf": funnel_shift,
    "mov": move,
    "cvta": convert_address,
}
