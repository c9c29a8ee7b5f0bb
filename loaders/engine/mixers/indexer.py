"""Sparse attention's indexer: a small attention of its own, which picks what the real one sees."""

from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.sizes import ceil_div, pieces_of
from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.recorder import Recorder, Tokens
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
            norms = (self._query_norm, self._key_norm)
            step.add(
                IndexStore(batch, cache, queries, heads[:, -1], *norms, *self._rotations(tokens))
            )
            scores = step.buffer(min(count, _SCORED_TOKENS), blocks, dtype=np.float32)
            for piece in pieces_of(count, _SCORED_TOKENS):
                step.add(ScoreBlocks(batch, cache, piece.start, queries, scores[: len(piece)]))
                step.add(ChooseBlocks(batch, cache, piece.start, scores[: len(piece)], mask))
        return mask

    def _rotations(self, tokens: Tokens) -> list[Rotation]:
        """Each token's rotation, and that of the first token of the block that it would end."""
        config = self._rope.config
        functions = (
            self._rope.write_angles,
            _EarlierAngles(self._rope, self.cache.block_tokens - 1),
        )
        tables = [tokens.table(function, config.dimensions) for function in functions]
        return [Rotation(angles, config.is_interleaved) for angles in tables]
