"""Load just the ranges of tensors that vLLM gives to a rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.base.sizes import round_up
from ..model import Model, load
from ..parts import Shard
from ..weight import Weight


@dataclass(frozen=True)
class Cut(Shard):
    """The `wanted` rows or columns, widened to whole blocks.

    vLLM's equal parts may meet inside a block. Both ranks then hold it and multiply the other's
    columns by zeros, which costs less than the exchange of activations that unequal parts need.
    """

    rank: int = 0
    ranks: int = 1
    wanted: range = range(0)

    def span(self, length: int, block: int = 1) -> range:
        return range(self.wanted.start // block * block, round_up(self.wanted.stop, block))


class Piece(NamedTuple):
    tensor: str
    shard: Shard


def rows_of_joined(tensors: Iterable[Tensor], rows: range) -> list[Piece]:
    """`rows` count through `tensors`, as if they were one."""
    pieces, first = [], 0
    for tensor in tensors:
        if own := range(max(rows.start - first, 0), min(rows.stop - first, tensor.rows)):
            pieces.append(Piece(tensor.name, Cut("rows", wanted=own)))
        first += tensor.rows
    return pieces


def load_pieces(
    path: str, device: object, pieces: Iterable[Piece], **options: Any
) -> tuple[dict[Piece, Weight], list[Model]]:
    """A load takes one part of a tensor, so its further parts each take another load."""
    rounds: list[dict[str, Shard]] = []
    for tensor, shard in dict.fromkeys(pieces):
        if all(tensor in shards for shards in rounds):
            rounds.append({})
        next(shards for shards in rounds if tensor not in shards)[tensor] = shard
    loads = [load(path, device, only=list(shards), shards=shards, **options) for shards in rounds]
    weights = {
        Piece(tensor, shard): loaded[tensor]
        for shards, loaded in zip(rounds, loads, strict=True)
        for tensor, shard in shards.items()
    }
    return weights, loads
