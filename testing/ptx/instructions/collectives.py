"""Barriers, shuffles, votes, mma and traps. The scheduler gathers the threads that take part."""

from testing.ptx.datatypes import WARP_SIZE
from testing.ptx.decoder import Decoder, Operand, Operation

# `ShuffleMode` in core/collectives.h.
_SHUFFLES = ["up", "down", "bfly", "idx"]


def barrier(decoder: Decoder) -> Operation:
    decoder.require(decoder.take("sync") and len(decoder.operands) == 1)
    if decoder.take("warp"):
        return decoder.emit("bar.warp", [], [_members(decoder)])
    decoder.take("cta")
    decoder.take("aligned")
    return decoder.emit("nothing")


def shuffle(decoder: Decoder) -> Operation:
    mode = decoder.take(*_SHUFFLES)
    decoder.require(mode and decoder.take("sync"))
    first, *given, _ = decoder.operands
    value, in_range = first if isinstance(first, list) else (first, "_")
    targets = [decoder.target(value, "b32"), decoder.target(in_range, "pred")]
    sources = [*(decoder.source(operand, "b32") for operand in given), _members(decoder)]
    return decoder.emit("shfl", targets, sources, _SHUFFLES.index(mode))


def vote(decoder: Decoder) -> Operation:
    decoder.require(decoder.take("sync") and decoder.take("ballot"))
    target, source, _ = decoder.operands
    sources = [decoder.source(source, "pred"), _members(decoder)]
    return decoder.emit("ballot", [decoder.target(target, "b32")], sources)


def matrix_multiply(decoder: Decoder) -> Operation:
    shape = decoder.take("m16n8k16", "m16n8k8")
    decoder.require(shape and all(map(decoder.take, ("sync", "aligned", "row", "col"))))
    decoder.require(decoder.types in [["f32", half, half, "f32"] for half in ("f16", "bf16")])
    pair = f"{decoder.types[1]}x2"
    k_groups = 2 if shape == "m16n8k16" else 1
    decoder.require([len(each) for each in decoder.operands] == [4, 2 * k_groups, k_groups, 4])
    d, a, b, c = decoder.operands
    sources = [decoder.source(register, pair) for register in a + b]
    sources += [decoder.source(register, "f32") for register in c]
    targets = [decoder.target(register, "f32") for register in d]
    return decoder.emit(f"mma.{shape}", targets, sources)


def fence(decoder: Decoder) -> Operation:
    """Nothing to do: every store is visible at once."""
    decoder.take("sc", "acq_rel")
    decoder.take("cta", "gl", "gpu", "sys")
    return decoder.emit("nothing")


def _members(decoder: Decoder) -> Operand:
    """Only whole warps are supported. A mask in a register can be checked only when it runs."""
    if isinstance(members := decoder.operands[-1], int):
        decoder.require(members % 2**WARP_SIZE == 2**WARP_SIZE - 1)
    return decoder.source(members, "u32")


INSTRUCTIONS = {
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "vote": vote,
    "mma": matrix_multiply,
    "membar": fence,
    "fence": fence,
    "trap": lambda decoder: decoder.emit("trap"),
}
