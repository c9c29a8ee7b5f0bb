"""For each kind of vLLM's layers: the pieces that this rank needs, and the module over them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qpack.format_spec.artifact.manifest import Tensor
from ..hf.filling import joined
from ..parts import Shard
from ..torch.experts import Experts
from ..torch.modules import Embedding
from ..weight import Weight
from .pieces import Cut, Piece, rows_of_joined
from .projection import Projection, halves_from_pairs, own_bias

Biases = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Need:
    """`build` takes a weight for each piece, and whole biases by the names of their weights."""

    pieces: Sequence[Piece]
    build: Callable[[list[Weight], Biases], nn.Module]


def of_linear(layer: Any, tensors: Sequence[Tensor], head_sizes: Sequence[int]) -> Need:
    sizes, cols = layer.output_partition_sizes, range(layer.input_size)
    if isinstance(layer, RowParallelLinear):
        cols = _part(cols, layer.tp_rank, layer.input_size_per_partition)
    if isinstance(layer, ColumnParallelLinear) and layer.tp_size > 1:
        pieces = [piece for rows in _own_rows(layer) for piece in rows_of_joined(tensors, rows)]
    else:
        pieces = [Piece(tensor.name, Cut("cols", wanted=cols)) for tensor in tensors]

    def build(weights: list[Weight], biases: Biases) -> nn.Module:
        order = halves_from_pairs(sizes, head_sizes)
        # Of the ranks whose results are added up, only the first adds the bias.
        return Projection(weights, {} if cols.start else biases, cols, sum(sizes), order)

    return Need(pieces, build)


def _own_rows(layer: Any) -> Iterator[range]:
    """Each output, such as Q, K or V, is cut on its own."""
    whole = range(0)
    for index, size in enumerate(layer.output_partition_sizes):
        # With fewer key and value heads than ranks, neighbouring ranks hold the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
        whole = range(whole.stop, whole.stop + size * layer.tp_size // copies)
        yield _part(whole, layer.tp_rank // copies, size)


def _part(whole: range, rank: int, size: int) -> range:
    return whole[rank * size :][:size]


def of_vocabulary(layer: Any, table: Tensor) -> Need:
    own, padded = layer.shard_indices, layer.num_embeddings_per_partition
    # A rank whose part is all padding still looks up a first row, which vLLM then masks.
    rows = range(min(own.org_vocab_start_index, table.rows - 1), own.org_vocab_end_index)

    def build(weights: list[Weight], biases: Biases) -> nn.Module:
        if isinstance(layer, ParallelLMHead):
            return Projection(weights, biases, range(table.cols), padded)
        return Embedding(joined(weights, 2), layer.params_dtype)  # type: ignore[arg-type]

    return Need(rows_of_joined([table], rows), build)


def of_experts(layer: Any, gate_up: Sequence[Tensor], down: Tensor, gate: str) -> Need:
    """Any cut will do, since vLLM only adds up what the ranks give."""
    moe = layer.moe_config.moe_parallel_config
    rank, ranks = (moe.ep_rank, moe.ep_size) if moe.use_ep else (moe.tp_rank, moe.tp_size)
    block = down.type.block_weights
    # By width, every rank has the same work whichever experts are picked.
    is_even_only_by_experts = down.cols % (block * ranks) and not down.experts % ranks
    if moe.use_ep or len(gate_up) == 1 or is_even_only_by_experts:
        inner = outer = Shard("experts", rank, ranks)
    else:
        inner, outer = Shard("rows", rank, ranks, block), Shard("cols", rank, ranks)

    def build(weights: list[Weight], biases: Biases) -> nn.Module:
        *first, last = weights
        return Experts(
            joined(first, 3),
            last,
            gate=gate,
            gate_up_bias=own_bias(first, biases),
            down_bias=own_bias([last], biases),
        )

    return Need([*(Piece(t.name, inner) for t in gate_up), Piece(down.name, outer)], build)
