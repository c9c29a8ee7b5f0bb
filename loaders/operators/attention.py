"""Attention's two operators: one writes the KV cache, and the other reads it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.sizes import pieces_of
from .activations import softmax
from .base import Floats, Ids, Operator
from .batch import HEAD_MULTIPLE, PAGE_TOKENS, Batch, CacheMemory, KvLayer
from .elementwise import Norm
from .kv_pages import read_page, write_page

# The most scores that the NumPy form holds at once.
_SCORES_AT_ONCE = 1 << 21


@dataclass(frozen=True, eq=False)
class Rotation:
    """RoPE on each head's dimensions from `first` on.

    `angles` is contiguous, and holds each token's cosines and then its sines. The two numbers of
    a pair are side by side if it `is_interleaved`, and else half the rotated dimensions apart.
    """

    angles: Floats
    is_interleaved: bool
    first: int = 0

    def apply(self, heads: Floats) -> Floats:
        cosines, sines = np.split(self.angles[:, None], 2, -1)
        rotated = heads.copy()
        part = rotated[..., self.first : self.first + self.angles.shape[1]]
        low, high = (
            (part[..., ::2], part[..., 1::2]) if self.is_interleaved else np.split(part, 2, -1)
        )
        new_low = low * cosines - high * sines
        high[...] = high * cosines + low * sines
        low[...] = new_low
        return rotated


@dataclass(frozen=True, eq=False)
class RopeStore(Operator):
    """Normalizes and rotates the queries in place, and the keys on their way into the KV cache.

    Without `keys`, nothing is stored: the layer reads another's cache. `values` may be `keys`.
    """

    batch: Batch
    cache: KvLayer
    queries: Floats
    keys: Floats | None
    values: Floats | None
    rotation: Rotation | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None

    def run_in_numpy(self) -> None:
        self.queries[...] = self._rotated(self.queries, self.query_norm)
        if self.keys is None:
            return
        layer = self.cache
        entries = np.zeros((self.batch.size, layer.heads, layer.stored_size), np.float32)
        entries[..., : layer.key_size] = self._rotated(self.keys, self.key_norm)
        if self.values is not None:
            values = self.values if self.value_norm is None else self.value_norm.apply(self.values)
            entries[..., layer.value_start : layer.value_start + layer.value_size] = values
        for run in self.batch.runs:
            numbers, slots = np.divmod(self.batch.positions[run.rows], PAGE_TOKENS)
            for number in set(numbers.tolist()):
                is_inside = numbers == number
                page = read_page(run.memory, layer, number)
                page[:, slots[is_inside]] = entries[run.rows][is_inside].swapaxes(0, 1)
                write_page(run.memory, layer, number, page)

    def _rotated(self, heads: Floats, norm: Norm | None) -> Floats:
        heads = heads if norm is None else norm.apply(heads)
        return heads if self.rotation is None else self.rotation.apply(heads)


def relative_keys_of(by_distance: Floats) -> Floats:
    """`Attend.relative_keys`, from a row for each distance.

    It has a column for each, farthest first and between zeros, so that a kernel reads a run of
    positions as one vector.
    """
    return np.pad(by_distance[::-1].T, [(0, 0), (HEAD_MULTIPLE, HEAD_MULTIPLE)]).copy()


@dataclass(frozen=True, eq=False)
class Attend(Operator):
    """Causal attention to each token's own sequence. Neighbouring heads share a KV head.

    Scores are multiplied by `scale`, and then soft-capped at `score_cap`. `sinks` has a score for
    each head, or for each token's, which takes its share of the softmax and has no value.

    A score then gains the product of `relative_queries` and the relative key of its distance, if
    there is one. `block_mask` has a bit for each token and each block of `block_tokens` positions,
    and the token sees only the blocks whose bits are set.
    """

    batch: Batch
    cache: KvLayer
    queries: Floats
    out: Floats
    scale: float
    score_cap: float | None = None
    sinks: Floats | None = None
    relative_queries: Floats | None = None
    relative_keys: Floats | None = None
    block_mask: Ids | None = None
    block_tokens: int = 1

    @property
    def token_sinks(self) -> Floats | None:
        """Shaped [token, head]."""
        return None if self.sinks is None else np.broadcast_to(self.sinks, self.queries.shape[:2])

    @property
    def relative_extent(self) -> int:
        """How many distances have a relative key."""
        return 0 if self.relative_keys is None else self.relative_keys.shape[1] - 2 * HEAD_MULTIPLE

    def run_in_numpy(self) -> None:
        for run in self.batch.runs:
            positions = self.batch.positions[run.rows]
            window = self.cache.window or int(positions[-1]) + 1
            live = np.arange(max(positions[0] - window + 1, 0), positions[-1] + 1)
            keys, values = self._read(run.memory, int(live[0]), len(live))
            at_once = max(1, _SCORES_AT_ONCE // (len(live) * self.queries.shape[1]))
            for piece in pieces_of(len(positions), at_once):
                rows = slice(run.rows.start + piece.start, run.rows.start + piece.stop)
                weights = self._weights(rows, keys, live)
                attended = (weights @ values[:, None]).transpose(2, 0, 1, 3)
                self.out[rows] = attended.reshape(len(piece), *self.out.shape[1:])

    def _read(self, memory: CacheMemory, first: int, count: int) -> tuple[Floats, Floats]:
        """The keys and the values of these positions, shaped [head, position, size]."""
        numbers = range(first // PAGE_TOKENS, (first + count - 1) // PAGE_TOKENS + 1)
        pages = [read_page(memory, self.cache, number) for number in numbers]
        stored = np.concatenate(pages, 1)[:, first % PAGE_TOKENS :][:, :count]
        values = stored[..., self.cache.value_start :]
        return stored[..., : self.cache.key_size], values[..., : self.cache.value_size]

    def _weights(self, rows: slice, keys: Floats, live: Ids) -> Floats:
        """Shaped [KV head, head of its group, token, position]."""
        queries = self.queries[rows]
        distances = self.batch.positions[rows, None] - live
        grouped = queries.reshape(len(queries), len(keys), -1, queries.shape[2])
        scores = grouped.transpose(1, 2, 0, 3) @ keys[:, None].swapaxes(2, 3) * self.scale
        if self.score_cap:
            scores = np.tanh(scores / self.score_cap) * self.score_cap
        if self.relative_queries is not None and self.relative_keys is not None:
            products = self.relative_queries[rows].swapaxes(0, 1) @ self.relative_keys
            columns = (HEAD_MULTIPLE + self.relative_extent - 1 - distances)[None]
            biases = np.take_along_axis(products, columns.clip(0, products.shape[2] - 1), -1)
            scores += biases.reshape(scores.shape)
        scores[..., ~self._is_seen(rows, live, distances)] = -np.inf
        if self.token_sinks is None:
            return softmax(scores)
        sinks = self.token_sinks[rows].T.reshape(*scores.shape[:3], 1)
        return softmax(np.concatenate([scores, sinks], -1))[..., :-1]

    def _is_seen(self, rows: slice, live: Ids, distances: Ids) -> NDArray[np.bool]:
        is_seen = distances >= 0
        if self.cache.window:
            is_seen &= distances < self.cache.window
        if self.block_mask is not None:
            bits = np.unpackbits(self.block_mask[rows].view(np.uint8), 1, bitorder="little")
            is_seen &= bits[:, live // self.block_tokens] == 1
        return is_seen
