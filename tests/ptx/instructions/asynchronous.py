"""cp.async, its groups and waits; and ldmatrix."""

import numpy as np

from tests.ptx import spaces
from tests.ptx.datatypes import WARP_SIZE
from tests.ptx.decoder import Decoder, Step
from .access import address_reader
from .mma import check_whole_warps


def copy(decoder: Decoder) -> Step:
    decoder.require(decoder.take("async"))
    if decoder.take("commit_group"):
        return lambda batch: batch.shared.commit(batch.mask)
    if decoder.take("wait_group"):
        (newest,) = decoder.operands
        return lambda batch: batch.shared.wait(batch.mask, newest)

    level = decoder.take("ca", "cg")
    decoder.require(level and decoder.take("shared", "shared::cta") and decoder.take("global"))
    decoder.require(len(decoder.operands) == 3)
    *addresses, width = decoder.operands
    decoder.require(width in ((16,) if level == "cg" else (4, 8, 16)))
    readers, pc = [address_reader(decoder, address) for address in addresses], decoder.statement.pc

    def start(batch):
        targets, sources = (read(batch.registers)[batch.active] for read in readers)
        items = spaces.load(batch, pc, "global", batch.active, sources, width)
        spaces.store(batch, pc, "shared", batch.active, targets, items)
        batch.shared.hold_back(batch.active, targets, width)

    return start


def load_matrices(decoder: Decoder) -> Step:
    """Lanes 8i to 8i + 7 name the rows of matrix i, and lane 4g + q gets word q of each row g."""
    decoder.require(all(map(decoder.take, ("sync", "aligned", "m8n8"))) and decoder.type == "b16")
    targets, address = decoder.operands
    decoder.require(decoder.take(f"x{len(targets)}") and decoder.take("shared", "shared::cta"))
    writers = [decoder.writer(target, "b32") for target in targets]
    read_addresses, pc = address_reader(decoder, address), decoder.statement.pc

    def load(batch):
        check_whole_warps(batch)
        threads, addresses = batch.index[batch.active], read_addresses(batch.registers)
        lanes = threads % WARP_SIZE
        for matrix, write in enumerate(writers):
            rows = addresses[threads - lanes + 8 * matrix + lanes // 4]
            spaces.check_alignment(rows, 16)
            words = np.zeros(batch.size, np.uint32)
            found = spaces.load(batch, pc, "shared", batch.active, rows + 4 * (lanes % 4), 4)
            words[batch.active] = found.view(np.uint32)
            write(batch, words)

    return load


INSTRUCTIONS = {"cp": copy, "ldmatrix": load_matrices}
