"""Tensor cores: mma.sync m16n8k16 and m16n8k8, on f16 or bf16, accumulating in f32.

Lane 4g + q holds pairs of neighbours in a row of A, a column of B, and a row of C and D:

    register i of A: row g + 8 (i % 2), k = 8 (i // 2) + 2q and the next
    register i of B: column g,          k = 8 i + 2q and the next
    register i of C: row g + 8 (i // 2), column 2q + i % 2
"""

import numpy as np

from tests.ptx.batch import EVERY_THREAD
from tests.ptx.datatypes import HALF_VALUES, WARP_SIZE
from tests.ptx.decoder import Decoder, Step
from tests.ptx.errors import Fault

_SMALLEST_EXPONENT = {"f16": -14, "bf16": -126, "f32": -126}
_EXPONENT_OF_ZERO = -400  # Never the largest, yet twice this is still within float64's range.


def matrix_multiply(decoder: Decoder) -> Step:
    shape = decoder.take("m16n8k16", "m16n8k8")
    decoder.require(shape and all(map(decoder.take, ("sync", "aligned", "row", "col"))))
    decoder.require(decoder.types in [["f32", half, half, "f32"] for half in HALF_VALUES])
    half, k_groups = decoder.types[1], 2 if shape == "m16n8k16" else 1
    decoder.require([len(each) for each in decoder.operands] == [4, 2 * k_groups, k_groups, 4])
    writers = [decoder.writer(operand, "f32") for operand in decoder.operands[0]]
    fragments = [
        [decoder.reader(operand, type_name) for operand in operands]
        for operands, type_name in zip(decoder.operands[1:], ("b32", "b32", "f32"), strict=True)
    ]

    def multiply(batch):
        check_whole_warps(batch)
        a, b, c = [np.array([read(batch.registers) for read in each]) for each in fragments]
        a, b = _rows_along_k(a, k_groups, half), _rows_along_k(b, k_groups, half)
        if (bits := batch.launch.truncate_mma_bits) is None:
            # BLAS is twice as fast on contiguous operands.
            d = (_to_registers(a @ b.mT.copy()) + c).astype(np.float32)
        else:
            d = _to_registers(_truncated_product(a, b, _to_tiles(c), half, bits))
        for write, values in zip(writers, d, strict=True):
            write(batch, values)

    return multiply


def check_whole_warps(batch) -> None:
    if batch.active is not EVERY_THREAD:
        warps = np.count_nonzero(batch.mask.reshape(-1, WARP_SIZE).any(axis=1))
        if batch.active.size != warps * WARP_SIZE:
            raise Fault("divergent warp operation: it needs all 32 lanes")


def _rows_along_k(registers: np.ndarray, k_groups: int, half: str) -> np.ndarray:
    """From [register, thread] to float64 [warp, row of A or column of B, k]."""
    row_groups = len(registers) // k_groups
    # The four lanes of a row move as one item, which is much faster than word by word.
    quads = registers.view("V16").reshape(k_groups, row_groups, -1, 8).transpose(2, 1, 3, 0)
    bits = quads.copy().view(np.uint16).reshape(-1, 8 * row_groups, 8 * k_groups)
    return HALF_VALUES[half].take(bits, mode="wrap")  # Nothing wraps, but this mode is faster.


def _to_tiles(registers: np.ndarray) -> np.ndarray:
    """An accumulator, from [register, thread] to [warp, row, column]."""
    return registers.reshape(2, 2, -1, 8, 4).transpose(2, 0, 3, 4, 1).reshape(-1, 16, 8)


def _to_registers(tiles: np.ndarray) -> np.ndarray:
    return tiles.reshape(-1, 2, WARP_SIZE, 2).transpose(1, 3, 0, 2).copy().reshape(4, -1)


def _truncated_product(a, b, c, half: str, fraction_bits: int) -> np.ndarray:
    """A pessimistic tensor core.

    Products are not normalised. They and the accumulator are aligned to the largest exponent among
    them, and lose whatever lies below `fraction_bits`. The sum is truncated to float32 too.
    """
    products = a[:, :, None] * b[:, None]
    exponents = _exponents(a, half)[:, :, None] + _exponents(b, half)[:, None]
    largest = np.maximum(exponents.max(axis=-1), _exponents(c, "f32"))
    unit = np.ldexp(1.0, largest - fraction_bits)
    total = (np.trunc(products / unit[..., None]).sum(axis=-1) + np.trunc(c / unit)) * unit
    nearest = total.astype(np.float32)
    rounded_up = (np.abs(nearest) > np.abs(total)) & np.isfinite(nearest)
    return np.where(rounded_up, np.nextafter(nearest, np.float32(0)), nearest)


def _exponents(values: np.ndarray, type_name: str) -> np.ndarray:
    """As stored: a subnormal has the smallest exponent, however few bits it uses."""
    stored = np.maximum(np.frexp(values)[1] - 1, _SMALLEST_EXPONENT[type_name])
    return np.where(values == 0, _EXPONENT_OF_ZERO, stored)


INSTRUCTIONS = {"mma": matrix_multiply}
