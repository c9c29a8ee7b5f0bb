"""The operators of sparse attention's indexer, which picks the blocks of tokens to attend to."""

from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.sizes import ceil_div, round_up
from .attention import Rotation
from .base import CACHE_LINE, Floats, Ids, Operator
from .batch import PAGE_TOKENS, Batch, CacheMemory
from .elementwise import Norm

_FLOAT_BYTES = 4


@dataclass(frozen=True)
class IndexLayer:
    """Where an indexer's keys of `size` numbers lie: `offset` bytes into each full page.

    A page has a row in float32 for each of its tokens, and then one for each block that ends in it.
    A token attends to `kept_blocks` whole blocks, and to the incomplete one that it is in.
    """

    size: int
    block_tokens: int
    kept_blocks: int
    offset: int = 0

    @property
    def page_bytes(self) -> int:
        rows = PAGE_TOKENS + ceil_div(PAGE_TOKENS, self.block_tokens)
        return round_up(rows * self.size * _FLOAT_BYTES, CACHE_LINE)

    def place_of_token(self, position: int) -> tuple[int, int]:
        """The page and the row of its key."""
        return divmod(position, PAGE_TOKENS)

    def place_of_block(self, block: int) -> tuple[int, int]:
        page, slot = divmod((block + 1) * self.block_tokens - 1, PAGE_TOKENS)
        return page, PAGE_TOKENS + slot // self.block_tokens

    def read(self, memory: CacheMemory, page: int, row: int) -> Floats:
        nbytes = self.size * _FLOAT_BYTES
        return memory.full.pages[page].read(self.offset + row * nbytes, nbytes).view(np.float32)

    def write(self, memory: CacheMemory, page: int, row: int, key: Floats) -> None:
        data = np.ascontiguousarray(key, np.float32)
        memory.full.pages[page].write(data, self.offset + row * data.nbytes)


@dataclass(frozen=True, eq=False)
class IndexStore(Operator):
    """Normalizes and rotates the queries in place, and stores the keys as they are.

    A token that ends a block also stores the block's key: the mean of its tokens' keys, normalized,
    and rotated by that token's `block_rotation`.
    """

    batch: Batch
    cache: IndexLayer
    queries: Floats
    keys: Floats
    query_norm: Norm
    key_norm: Norm
    rotation: Rotation
    block_rotation: Rotation

    def run_in_numpy(self) -> None:
        cache = self.cache
        self.queries[...] = self.rotation.apply(self.query_norm.apply(self.queries))
        for run in self.batch.runs:
            for token in range(run.rows.start, run.rows.stop):
                position = int(self.batch.positions[token])
                cache.write(run.memory, *cache.place_of_token(position), self.keys[token])
                if (position + 1) % cache.block_tokens == 0:
                    self._store_block(run.memory, token, position // cache.block_tokens)

    def _store_block(self, memory: CacheMemory, token: int, block: int) -> None:
        cache = self.cache
        positions = range(block * cache.block_tokens, (block + 1) * cache.block_tokens)
        keys = [cache.read(memory, *cache.place_of_token(position)) for position in positions]
        mean = self.key_norm.apply(np.mean(keys, 0))
        rotation = self.block_rotation
        own = Rotation(rotation.angles[token : token + 1], rotation.is_interleaved, rotation.first)
        cache.write(memory, *cache.place_of_block(block), own.apply(mean[None, None]))


@dataclass(frozen=True, eq=False)
class ScoreBlocks(Operator):
    """scores[i, block] = the sum over heads of relu(query @ key), for token `first + i`.

    Only the blocks that are complete at a token get scores, and only if it cannot keep them all.
    """

    batch: Batch
    cache: IndexLayer
    first: int
    queries: Floats
    scores: Floats

    def run_in_numpy(self) -> None:
        cache = self.cache
        for run in self.batch.runs:
            end = min(run.rows.stop, self.first + len(self.scores))
            keys: list[Floats] = []
            for token in range(max(run.rows.start, self.first), end):
                blocks = (int(self.batch.positions[token]) + 1) // cache.block_tokens
                if blocks <= cache.kept_blocks:
                    continue
                for block in range(len(keys), blocks):
                    keys.append(cache.read(run.memory, *cache.place_of_block(block)))
                products = self.queries[token] @ np.stack(keys).T
                self.scores[token - self.first, :blocks] = np.maximum(products, 0).sum(0)


@dataclass(frozen=True, eq=False)
class ChooseBlocks(Operator):
    """From those `scores` to each token's row of `mask`, which has a bit for each block.

    Ties go to the earliest block. Bits past the token's own block mean nothing.
    """

    batch: Batch
    cache: IndexLayer
    first: int
    scores: Floats
    mask: Ids

    def run_in_numpy(self) -> None:
        cache = self.cache
        for token, scores in enumerate(self.scores, self.first):
            blocks = (int(self.batch.positions[token]) + 1) // cache.block_tokens
            bits = np.ones(round_up(blocks + 1, 64), np.bool)
            bits[np.argsort(-scores[:blocks], stable=True)[cache.kept_blocks :]] = False
            words = np.packbits(bits, bitorder="little").view(np.int64)
            self.mask[token, : len(words)] = words
