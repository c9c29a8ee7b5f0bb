"""For each kind of vLLM layer: the tensor slices that this rank loads, and the module to build."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qpack.loaders.core.parts import Cut, Shard, Slice
from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.models.header import Header
from qpack.loaders.models.inventory import Source
from qpack.loaders.torch.experts import Experts
from qpack.loaders.torch.modules import Embedding
from .rank_linear import RankLinear, output_order

Sources = Mapping[str, Source]


@dataclass(frozen=True)
class Claim:
    """A layer's `sources`, sharded for this rank. `build` makes its module once they are loaded."""

    sources: Sources
    build: Callable[[Parameters, torch.dtype], nn.Module]


def of_linear(layer: Any, header: Header, stored: Sources, outputs: Sequence[str]) -> Claim:
    """The Claim of a linear layer that fuses `outputs`, which the file may store as one matrix."""
    sizes, cols = layer.output_partition_sizes, range(layer.input_size)
    if isinstance(layer, RowParallelLinear):
        cols = _part(cols, layer.tp_rank, layer.input_size_per_partition)
    if isinstance(layer, ColumnParallelLinear) and layer.tp_size > 1:
        sources = _cut_rows(header, stored, _own_rows(layer))
    else:
        sources = {name: one.cut(Cut("cols", wanted=cols)) for name, one in stored.items()}

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        weight, bias = parameters.take_matrix(list(stored), dtype)
        order = output_order(parameters, dict(zip(outputs, sizes, strict=False)))
        # In a row-parallel layer, only the first rank adds the bias.
        return RankLinear(weight, None if cols.start else bias, cols, sum(sizes), order)

    return Claim(sources, build)


def _own_rows(layer: Any) -> Iterator[range]:
    """This rank's rows of a column-parallel layer: a range for each output, such as Q, K or V."""
    whole = range(0)
    for index, size in enumerate(layer.output_partition_sizes):
        # With fewer KV heads than ranks, adjacent ranks hold copies of the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
        whole = range(whole.stop, whole.stop + size * layer.tp_size // copies)
        yield _part(whole, layer.tp_rank // copies, size)


def _part(whole: range, rank: int, size: int) -> range:
    return whole[rank * size :][:size]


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
    return {name: replace(one, slices=tuple(slices[name])) for name, one in sources.items()}


def of_vocabulary(layer: Any, header: Header, parameter: str, source: Source) -> Claim:
    """The Claim of the embedding or the output layer, sharded by vocabulary."""
    own, table = layer.shard_indices, header.tensors[source.tensors[0]]
    # A rank whose shard is all padding still needs one row to look up, which vLLM then masks.
    rows = range(min(own.org_vocab_start_index, table.rows - 1), own.org_vocab_end_index)

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        weight, bias = parameters.take_matrix([parameter], dtype)
        if isinstance(layer, ParallelLMHead):
            return RankLinear(weight, bias, range(table.cols), layer.num_embeddings_per_partition)
        return Embedding(weight, layer.params_dtype)

    return Claim({parameter: source.cut(Cut("rows", wanted=rows))}, build)


def of_experts(layer: Any, header: Header, sources: Sources, gate: str) -> Claim:
    """The Claim of an MoE layer. Any sharding works, since vLLM only sums the ranks' outputs."""
    gate_up, down = (f"{layer.layer_name}.{name}" for name in ("gate_up_proj", "down_proj"))
    moe, last = layer.moe_config.moe_parallel_config, header.tensors[sources[down].tensors[0]]
    rank, ranks = (moe.ep_rank, moe.ep_size) if moe.use_ep else (moe.tp_rank, moe.tp_size)
    block = last.type.block_weights
    # Sharding by width is preferred: ranks get equal work whichever experts are picked.
    is_even_only_by_experts = last.cols % (block * ranks) and not last.experts % ranks
    if moe.use_ep or len(sources[gate_up].tensors) == 1 or is_even_only_by_experts:
        inner = outer = Shard("experts", rank, ranks)
    else:
        inner, outer = Shard("rows", rank, ranks, block), Shard("cols", rank, ranks)

    def build(parameters: Parameters, dtype: torch.dtype) -> nn.Module:
        first, first_bias = parameters.take_matrix([gate_up], dtype, 3)
        second, second_bias = parameters.take_matrix([down], dtype, 3)
        return Experts(first, second, gate=gate, gate_up_bias=first_bias, down_bias=second_bias)

    return Claim({gate_up: sources[gate_up].cut(inner), down: sources[down].cut(outer)}, build)
