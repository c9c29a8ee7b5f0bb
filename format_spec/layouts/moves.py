"""Pack GGUF blocks into tiles and back in NumPy, by byte moves derived from two contracts."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.limits import MIB
from .contracts import Contract, bit_addresses

# The gather index of a wider tile row would not fit in the CPU's cache.
_MAX_GATHERED_ROW_BYTES = MIB
_BYTES_AT_ONCE = MIB // 4


@dataclass(frozen=True)
class Moves:
    """Target byte t is the OR, over i, of (source[index[i, t]] & mask[i, t]) << shift[i, t].

    On the raw side, a tile is its rows' blocks end to end. A negative shift goes right.
    """

    index: NDArray[np.intp]
    mask: NDArray[np.uint8]
    shift: NDArray[np.int8]


@lru_cache(maxsize=32)
def derive_moves(raw: Contract, tiled: Contract, to_tiles: bool) -> Moves:
    row_starts = np.arange(tiled.rows)[:, None, None] * raw.tile_bytes * 8
    in_blocks = bit_addresses(raw)
    in_tile = bit_addresses(tiled)
    raw_bits = np.concatenate([(in_blocks[name] + row_starts).ravel() for name in in_tile])
    tile_bits = np.concatenate([bits.ravel() for bits in in_tile.values()]).astype(np.int64)
    source, target = (raw_bits, tile_bits) if to_tiles else (tile_bits, raw_bits)
    target_bytes = tiled.tile_bytes if to_tiles else tiled.rows * raw.tile_bytes

    # Bits that go from one byte to one byte by the same shift are one move.
    keys = (target >> 3) << 24 | (source >> 3) << 4 | (target & 7) - (source & 7) + 8
    keys, move_of_bit = np.unique(keys, return_inverse=True)
    masks = np.bincount(move_of_bit, 1 << (source & 7))
    targets = keys >> 24
    levels = np.arange(len(keys)) - np.searchsorted(targets, targets)
    shape = (int(levels.max()) + 1, target_bytes)
    moves = Moves(np.zeros(shape, np.intp), np.zeros(shape, np.uint8), np.zeros(shape, np.int8))
    moves.index[levels, targets] = keys >> 4 & 0xFFFFF
    moves.mask[levels, targets] = masks
    moves.shift[levels, targets] = (keys & 15) - 8
    return moves


def pack(raw: Contract, tiled: Contract, rows: Bytes, buffer: Bytes | None = None) -> Bytes:
    """Pack [row, byte] blocks, in whole tile rows, into a flat array: `buffer` if it is given."""
    tile_rows = len(rows) // tiled.rows
    blocks = rows.shape[1] // raw.tile_bytes
    nbytes = tile_rows * blocks * tiled.tile_bytes
    matrix = np.empty(nbytes, np.uint8) if buffer is None else buffer[:nbytes]
    if words := _word_gather(raw, tiled, blocks, True):
        return _gather(rows.reshape(tile_rows, -1), *words, matrix)
    blocks_by_tile = rows.reshape(tile_rows, tiled.rows, blocks, -1).swapaxes(1, 2)
    tiles = _move(derive_moves(raw, tiled, True), blocks_by_tile.reshape(tile_rows * blocks, -1))
    for part, view in _plane_views(tiled, matrix, tile_rows, blocks):
        view[...] = tiles[:, part].reshape(view.shape)
    return matrix


def unpack(raw: Contract, tiled: Contract, matrix: Bytes, blocks: int) -> Bytes:
    """The inverse of `pack`, for rows of `blocks` blocks."""
    tile_rows = matrix.size // (blocks * tiled.tile_bytes)
    shape = (tile_rows * tiled.rows, blocks * raw.tile_bytes)
    if words := _word_gather(raw, tiled, blocks, False):
        return _gather(matrix.reshape(tile_rows, -1), *words, np.empty(shape, np.uint8))
    tiles = np.empty((tile_rows * blocks, tiled.tile_bytes), np.uint8)
    for part, view in _plane_views(tiled, matrix, tile_rows, blocks):
        tiles[:, part] = view.reshape(len(tiles), -1)
    blocks_by_tile = _move(derive_moves(raw, tiled, False), tiles)
    return blocks_by_tile.reshape(tile_rows, blocks, tiled.rows, -1).swapaxes(1, 2).reshape(shape)


@dataclass(frozen=True)
class PlaneStrides:
    """The offsets and strides of one plane in a packed matrix, in bytes."""

    tile_offset: int
    start: int
    tile_row: int
    block: int
    strip: int
    strip_bytes: int


def plane_strides(contract: Contract, tile_rows: int, blocks: int) -> list[PlaneStrides]:
    strides = []
    tile_offset = 0
    for plane in contract.planes:
        start = tile_offset * tile_rows * blocks
        width = plane.nbytes // plane.strips
        if plane.order == "rows":
            steps = (blocks * plane.nbytes, plane.nbytes, width)
        else:
            steps = (width, tile_rows * plane.nbytes, tile_rows * width)
        strides.append(PlaneStrides(tile_offset, start, *steps, width))
        tile_offset += plane.nbytes
    return strides


def _plane_views(
    contract: Contract, matrix: Bytes, tile_rows: int, blocks: int
) -> list[tuple[slice, Bytes]]:
    """Each plane's bytes within a tile, and its [tile row, block, strip, byte] view."""
    return [
        (
            slice(at.tile_offset, at.tile_offset + plane.nbytes),
            np.ndarray(
                (tile_rows, blocks, plane.strips, at.strip_bytes),
                np.uint8,
                matrix.data,
                at.start,
                (at.tile_row, at.block, at.strip, 1),
            ),
        )
        for plane, at in zip(
            contract.planes, plane_strides(contract, tile_rows, blocks), strict=True
        )
    ]


def _move(moves: Moves, tiles: Bytes) -> Bytes:
    result = np.zeros((len(tiles), moves.index.shape[1]), np.uint8)
    lefts, rights = (np.maximum(sign * moves.shift, 0).astype(np.uint8) for sign in (1, -1))
    step = max(1, _BYTES_AT_ONCE // result.shape[1])
    for first in range(0, len(tiles), step):
        for index, mask, left, right in zip(moves.index, moves.mask, lefts, rights, strict=True):
            bits = tiles[first : first + step].take(index, axis=1, mode="clip") & mask
            result[first : first + step] |= bits << left >> right
    return result


def _gather(tile_rows: Bytes, index: NDArray[np.intp], word: str, out: Bytes) -> Bytes:
    words = out.reshape(tile_rows.shape).view(word)
    tile_rows.view(word).take(index, axis=1, mode="clip", out=words)
    return out


@lru_cache(maxsize=16)
def _word_gather(
    raw: Contract, tiled: Contract, blocks: int, to_tiles: bool
) -> tuple[NDArray[np.intp], str] | None:
    """A gather index for one tile row, and the dtype of the words that it moves.

    None unless the layout only reorders whole bytes and a single gather is practical.
    """
    moves = derive_moves(raw, tiled, True)
    reorders_bytes = (moves.mask == 0xFF).all()
    fits_cache = blocks * tiled.tile_bytes <= _MAX_GATHERED_ROW_BYTES
    if not (reorders_bytes and fits_cache and tiled.is_sequential):
        return None
    size = next(size for size in (16, 8, 4, 2, 1) if _moves_whole_words(moves, raw, size))
    block_words = raw.tile_bytes // size
    row, word = np.divmod(moves.index[0, ::size] // size, block_words)
    index = ((row * blocks + np.arange(blocks)[:, None]) * block_words + word).ravel()
    if not to_tiles:
        index = np.argsort(index)
    return index, f"V{size}"


def _moves_whole_words(moves: Moves, raw: Contract, size: int) -> bool:
    if raw.tile_bytes % size:
        return False
    words = moves.index.reshape(-1, size)
    return bool((words == words[:, :1] // size * size + np.arange(size)).all())
