"""Barriers, shuffles, votes and traps. The scheduler has gathered the threads that take part."""

import numpy as np

from tests.ptx.datatypes import WARP_SIZE
from tests.ptx.decoder import Decoder, Step
from tests.ptx.errors import Fault


def barrier(decoder: Decoder) -> Step:
    decoder.require(decoder.take("sync") and len(decoder.operands) == 1)
    if not decoder.take("warp"):
        decoder.take("cta")
        decoder.take("aligned")
        return lambda batch: batch.shared.order_blocks(batch.mask)

    check_members = _member_check(decoder, decoder.operands[0])

    def warp_barrier(batch):
        check_members(batch)
        batch.shared.order_warps(batch.mask)

    return warp_barrier


def shuffle(decoder: Decoder) -> Step:
    mode = decoder.take("up", "down", "bfly", "idx")
    decoder.require(mode and decoder.take("sync"))
    targets, *sources, members = decoder.operands
    target, in_range_target = targets if isinstance(targets, list) else (targets, "_")
    write, write_in_range = decoder.writer(target, "b32"), decoder.writer(in_range_target, "pred")
    readers = [decoder.reader(operand, "s32") for operand in ("%laneid", *sources)]
    check_members = _member_check(decoder, members)

    def exchange(batch):
        check_members(batch)
        lane, values, choice, control = [read(batch.registers) for read in readers]
        source_lane, in_range = _source_lanes(mode, lane, choice & 31, control)
        source = batch.index + (source_lane - lane) * in_range
        if np.count_nonzero(batch.mask & ~batch.mask.take(source)):
            raise Fault("divergent warp operation: shuffle from a lane that has exited")
        write(batch, values.take(source).view(np.uint32))
        write_in_range(batch, in_range)

    return exchange


def vote(decoder: Decoder) -> Step:
    decoder.require(decoder.take("sync") and decoder.take("ballot"))
    target, source, members = decoder.operands
    write, read = decoder.writer(target, "b32"), decoder.reader(source, "pred")
    check_members = _member_check(decoder, members)

    def ballot(batch):
        check_members(batch)
        votes = np.packbits(read(batch.registers) & batch.mask, bitorder="little")
        write(batch, votes.view(np.uint32).repeat(WARP_SIZE))

    return ballot


def fence(decoder: Decoder) -> Step:
    """Nothing to do: every store is visible at once."""
    decoder.take("sc", "acq_rel")
    decoder.take("cta", "gl", "gpu", "sys")
    return lambda batch: None


def trap(decoder: Decoder) -> Step:
    def abort(batch):
        raise Fault("the kernel trapped")

    return abort


def _source_lanes(mode: str, lane, choice, control) -> tuple[np.ndarray, np.ndarray]:
    segment_mask = control >> 8 & 31
    first = lane & segment_mask
    limit = first | (control & 31 & ~segment_mask)
    if mode == "up":
        return lane - choice, lane - choice >= limit
    if mode == "down":
        source = lane + choice
    elif mode == "bfly":
        source = lane ^ choice
    else:
        source = first | (choice & ~segment_mask)
    return source, source <= limit


def _member_check(decoder: Decoder, members) -> Step:
    """Only whole warps are supported. A mask in a register can be checked only when it runs."""
    if isinstance(members, int):
        decoder.require(members % 2**WARP_SIZE == 2**WARP_SIZE - 1)
        return lambda batch: None
    read = decoder.reader(members, "u32")
    return lambda batch: decoder.require(not np.count_nonzero(~read(batch.registers)[batch.active]))


INSTRUCTIONS = {
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "vote": vote,
    "membar": fence,
    "fence": fence,
    "trap": trap,
}
