"""Loads, stores, atomics and cp.async."""

from testing.ptx.datatypes import DTYPES, kind_of
from testing.ptx.decoder import Decoder, Operation
from testing.ptx.memory import WIDEST_ACCESS
from testing.ptx.syntax import Statement

# `Space` in core/program.h.
_SPACES = ["global", "shared", "local", "param", "const", "generic"]
# These change timing or visibility between blocks, neither of which is modelled.
_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"),
    *("volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys"),
    *("L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L1::evict_{policy}" for policy in ("normal", "unchanged", "first", "last")),
)


def load(decoder: Decoder) -> Operation:
    targets, address = decoder.operands
    space, targets = _take_form(decoder, targets)
    targets = [decoder.target(target, decoder.type) for target in targets]
    return decoder.emit("ld", targets, [decoder.address(address)], _SPACES.index(space))


def store(decoder: Decoder) -> Operation:
    address, values = decoder.operands
    space, values = _take_form(decoder, values)
    # A copy of a struct to the stack includes its undefined padding.
    sources = [decoder.source(value, decoder.type, lenient=space == "local") for value in values]
    return decoder.emit("st", [], [decoder.address(address), *sources], _SPACES.index(space))


def atomic(decoder: Decoder) -> Operation:
    """Integer atom and red on global memory."""
    # red is atom with its result thrown away.
    operands = ["_", *decoder.operands] if decoder.opcode == "red" else decoder.operands
    target, address, *values = operands
    decoder.require(_take_form(decoder, values[0])[0] in ("global", "generic"))
    decoder.require(decoder.type in ("b32", "u32", "s32", "b64", "u64", "s64"))
    name = decoder.take("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc")
    sign = f".{kind_of(decoder.type)}" if name in ("min", "max") else ""
    sources = [decoder.address(address), *(decoder.source(value, decoder.type) for value in values)]
    targets = [decoder.target(target, decoder.type)]
    return decoder.emit(f"atom.{name}{sign}", targets, sources)


def copy(decoder: Decoder) -> Operation:
    decoder.require(decoder.take("async"))
    if decoder.take("commit_group"):
        return decoder.emit("cp.commit")
    if decoder.take("wait_group"):
        (newest,) = decoder.operands
        return decoder.emit("cp.wait", option=newest)
    level = decoder.take("ca", "cg")
    decoder.require(level and decoder.take("shared", "shared::cta") and decoder.take("global"))
    *addresses, width = decoder.operands
    decoder.require(len(addresses) == 2 and width in ((16,) if level == "cg" else (4, 8, 16)))
    return decoder.emit("cp.async", [], map(decoder.address, addresses), width)


def prefetch(decoder: Decoder) -> Operation:
    decoder.take("global")
    decoder.take("L1", "L2")
    return decoder.emit("nothing")


def narrowest_shared_store(statements: list[Statement]) -> int:
    """The least width, in bytes, of the stores that may reach shared memory."""
    widths = [
        DTYPES[statement.modifiers[-1]].itemsize * len(_as_list(statement.operands[1]))
        for statement in statements
        if statement.opcode == "st" and {"global", "local"}.isdisjoint(statement.modifiers)
    ]
    widths += [each.operands[2] for each in statements if each.opcode == "cp" and each.operands[2:]]
    return min(widths, default=WIDEST_ACCESS)


def _as_list(operand) -> list:
    return operand if isinstance(operand, list) else [operand]


def _take_form(decoder: Decoder, values) -> tuple[str, list]:
    """The state space, and the value operands."""
    space = decoder.take("global", "shared", "shared::cta", "local", "param", "const") or "generic"
    while decoder.take(*_HINTS):
        pass
    values = _as_list(values)
    decoder.require(len(values) == 1 or decoder.take(f"v{len(values)}"))
    decoder.require(len(values) * DTYPES[decoder.type].itemsize <= WIDEST_ACCESS)
    return space.removesuffix("::cta"), values


INSTRUCTIONS = {"ld": load, "st": store, "atom": atomic, "red": atomic, "cp": copy}
INSTRUCTIONS["prefetch"] = prefetch
