"""Sparse attention's indexer: a small attention of its own, which picks what the real one sees."""

from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.sizes import ceil_div, pieces_of
from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.recorder import PositionFunction, Recorder, Tokens
from qpack.loaders.engine.rope import Rope
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import IndexerConfig
from qpack.loaders.operators.attention import Rotation
from qpack.loaders.operators.base import Floats, Ids
from qpack.loaders.operators.elementwise import Norm
from qpack.loaders.operators.indexer import ChooseBlocks, IndexLayer, IndexStore, ScoreBlocks

# Each token has a score for every block of the context, so only a few tokens are scored at once.
_SCORED_TOKENS = 32
_MASK_WORD_BITS = 64


@dataclass(frozen=True)
class _EarlierAngles:
    """RoPE's angles of the position `distance` before each token's."""

    rope: Rope
    distance: int

    def __call__(self, positions: Ids, out: Floats) -> None:
        self.rope.write_angles(positions - self.distance, out)


class Indexer:
    def __init__(
        self, config: IndexerConfig, tensors: Tensors, rope: Rope, layout: CacheLayout
    ) -> None:
        self._rope = rope
        # A block is rotated to its first token, when its last one is stored.
        self._block_angles = _EarlierAngles(rope, config.block_tokens - 1)
        self._queries_and_key = tensors.linear("indexer.q_proj", "indexer.k_proj")
        self._query_norm = tensors.norm("indexer.q_norm")
        self._key_norm = tensors.norm("indexer.k_norm")
        cache = IndexLayer(config.head_size, config.block_tokens, config.kept_blocks)
        self.cache = layout.add_indexer(cache)

    def choose(self, step: Recorder, tokens: Tokens, hidden: Floats, norm: Norm | None) -> Ids:
        """Record the choice of each token's blocks, and give `Attend.block_mask`."""
        count = len(hidden)
        cache = self.cache
        batch = tokens.batch
        blocks = self._rope.context // cache.block_tokens + 1
        mask = step.buffer(count, ceil_div(blocks, _MASK_WORD_BITS), dtype=np.int64)
        with step.temporaries():
            heads = step.project(self._queries_and_key, hidden, norm).reshape(count, -1, cache.size)
            queries = heads[:, :-1]
            store = IndexStore(
                batch,
                cache,
                queries,
                keys=heads[:, -1],
                query_norm=self._query_norm,
                key_norm=self._key_norm,
                rotation=self._rotation(tokens, self._rope.write_angles),
                block_rotation=self._rotation(tokens, self._block_angles),
            )
            step.add(store)
            scores = step.buffer(min(count, _SCORED_TOKENS), blocks, dtype=np.float32)
            for piece in pieces_of(count, _SCORED_TOKENS):
                step.add(ScoreBlocks(batch, cache, piece.start, queries, scores[: len(piece)]))
                step.add(ChooseBlocks(batch, cache, piece.start, scores[: len(piece)], mask))
        return mask

    def _rotation(self, tokens: Tokens, write_angles: PositionFunction) -> Rotation:
        config = self._rope.config
        return Rotation(tokens.table(write_angles, config.dimensions), config.is_interleaved)
