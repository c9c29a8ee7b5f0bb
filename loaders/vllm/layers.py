"""For each kind of vLLM layer: the tensor slices that this rank loads, and the module to build."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qpack.loaders.core.parts import Cut, Shard, Slice
from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.header import Header
from qpack.loaders.models.tensor_map import Permutation, Source
from qpack.loaders.torch.modules import Embedding
from qpack.loaders.torch.scaled import experts_of
from .rank_linear import Places, RankLinear, ScatteredColumns, as_ranges, in_file

Sources = Mapping[str, Source]


@dataclass(frozen=True)
class Claim:
    """A layer's `sources`, sharded for this rank. `build` makes its module once they are loaded.

    `replaces` names the file's parameters that are among `sources` under another name.
    """

    sources: Sources
    build: Callable[[Parameters, torch.dtype], nn.Module]
    replaces: tuple[str, ...] = ()


def of_linear(layer: Any, header: Header, sources: Sources, members: Sequence[str]) -> Claim:
    """The Claim of a linear layer that fuses the projections `members`, or is the only one."""
    parent = layer.prefix.rpartition(".")[0]
    own = f"{layer.prefix}.weight"
    outputs = [f"{parent}.{member}.weight" for member in members]
    orders = [sources[name].order if name in sources else None for name in outputs]
    if isinstance(layer, RowParallelLinear):
        return _by_columns(layer, own, sources[own])
    rows = _own_rows(layer, orders)
    replaces: tuple[str, ...] = ()
    if all(name in sources and sources[name].slices for name in outputs):
        stored = {name: sources[name] for name in outputs}
    else:
        # The file holds all of a block's input projections as one, and vLLM as one or two.
        blocks = (block for block in architecture_of(header).blocks if members[0] in block.inputs)
        block = next(blocks, None)
        fused = f"{parent}.{block.fused}.weight" if block else outputs[0]
        replaces = (fused,)
        stored = {own: sources[fused]}
        if block and members[0] != block.inputs[0]:
            rows += sum(header.tensors[name].rows for name in stored[own].tensors)
            rows -= layer.output_size
    ranges, order = as_ranges(rows)

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        matrix = parameters.take_matrix(list(stored), dtype)
        indices = None if order is None else torch.tensor(order, device=matrix.weight.device)
        return RankLinear(matrix, range(layer.input_size), len(rows), indices)

    return Claim(_cut_rows(header, stored, ranges), build, replaces)


def _by_columns(layer: Any, parameter: str, source: Source) -> Claim:
    """The Claim of a row-parallel layer, in which each rank has some of the columns."""
    places = in_file(source.order, layer.input_size).reshape(layer.tp_size, -1)[layer.tp_rank]
    ranges, order = as_ranges(places)
    names = [parameter, *(f"{parameter}#{index}" for index in range(1, len(ranges)))]
    pieces = dict(zip(names, ranges, strict=True))

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        parts = []
        for name, cols in pieces.items():
            matrix = parameters.take_matrix([name], dtype)
            # The ranks' outputs are summed, so only the first adds the bias.
            matrix = matrix._replace(bias=None) if cols.start else matrix
            parts.append(RankLinear(matrix, cols, layer.output_size))
        if order is None and len(parts) == 1:
            return parts[0]
        return ScatteredColumns(parts, torch.tensor(places.argsort(), device=matrix.weight.device))

    return Claim({name: source.cut(Cut("cols", wanted=pieces[name])) for name in names}, build)


def _own_rows(layer: Any, orders: Sequence[Permutation | None]) -> Places:
    """For each output of a layer on this rank, its row in the file's matrices, concatenated."""
    rank, ranks = (
        (layer.tp_rank, layer.tp_size) if isinstance(layer, ColumnParallelLinear) else (0, 1)
    )
    rows: list[Places] = []
    totals: list[int] = []
    for index, size in enumerate(layer.output_partition_sizes):
        # With fewer KV heads than ranks, adjacent ranks hold copies of the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
        rows.append(sum(totals) + rank // copies * size + np.arange(size))
        totals.append(size * ranks // copies)
    if not any(orders):
        return np.concatenate(rows)
    if len(orders) != len(totals):
        # vLLM shards one projection in several parts, such as the Q, K and V of linear attention.
        totals = [len(order.places) for order in orders if order]
    places = [
        sum(totals[:index]) + in_file(order, totals[index]) for index, order in enumerate(orders)
    ]
    return np.concatenate(places)[np.concatenate(rows)]


def _cut_rows(header: Header, sources: Sources, wanted: Iterable[range]) -> Sources:
    """Slice out the `wanted` rows, numbered as if all tensors of `sources` were concatenated."""
    slices: dict[str, list[Slice]] = {name: [] for name in sources}
    for rows in wanted:
        first = 0
        for name, source in sources.items():
            for tensor in map(header.tensors.__getitem__, source.tensors):
                if own := range(max(rows.start - first, 0), min(rows.stop - first, tensor.rows)):
                    slices[name].append(Slice(tensor.name, Cut("rows", wanted=own)))
                first += tensor.rows
    return {name: replace(source, slices=tuple(slices[name])) for name, source in sources.items()}


def of_vocabulary(layer: Any, header: Header, parameter: str, source: Source) -> Claim:
    """The Claim of the embedding or the output layer, sharded by vocabulary."""
    own = layer.shard_indices
    table = header.tensors[source.tensors[0]]
    # A rank whose shard is all padding still needs one row to look up, which vLLM then masks.
    rows = range(min(own.org_vocab_start_index, table.rows - 1), own.org_vocab_end_index)

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        matrix = parameters.take_matrix([parameter], dtype)
        if isinstance(layer, ParallelLMHead):
            return RankLinear(matrix, range(table.cols), layer.num_embeddings_per_partition)
        return Embedding(matrix.weight, layer.params_dtype)

    return Claim({parameter: source.cut(Cut("rows", wanted=rows))}, build)


def of_experts(layer: Any, header: Header, sources: Sources, activation: str) -> Claim:
    """The Claim of an MoE layer. Any sharding works, since vLLM only sums the ranks' outputs."""
    gate_up, down = (f"{layer.layer_name}.{name}" for name in ("gate_up_proj", "down_proj"))
    moe = layer.moe_config.moe_parallel_config
    last = header.tensors[sources[down].tensors[0]]
    rank, ranks = (moe.ep_rank, moe.ep_size) if moe.use_ep else (moe.tp_rank, moe.tp_size)
    block = last.type.block_weights
    # Sharding by width is preferred: ranks get equal work whichever experts are picked.
    is_even_only_by_experts = last.cols % (block * ranks) and not last.experts % ranks
    if moe.use_ep or len(sources[gate_up].tensors) == 1 or is_even_only_by_experts:
        inner = outer = Shard("experts", rank, ranks)
    else:
        inner = Shard("rows", rank, ranks, block)
        outer = Shard("cols", rank, ranks)

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        first, second = (parameters.take_matrix([name], dtype, 3) for name in (gate_up, down))
        return experts_of(first, second, activation)

    return Claim({gate_up: sources[gate_up].cut(inner), down: sources[down].cut(outer)}, build)
