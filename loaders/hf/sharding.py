"""Split a model among ranks: each block by heads or by width, and the rest by vocabulary."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from qpack.format_spec.base.errors import UsageError
from ..parts import Shard
from ..torch.parallel import ColumnParallelLinear, Gather, ParallelEmbedding, RowParallelLinear
from .architectures.record import Architecture
from .header import Header
from .projections import hide_from_all_linear


def plan_shards(
    header: Header, config: Any, names: Mapping[str, str], rank: int, ranks: int
) -> dict[str, Shard]:
    """`names` gives each parameter's tensor."""
    if not header.architecture.blocks:
        raise UsageError(
            f"{header.path} is a {header.architecture.name!r}, which ranks cannot share"
        )
    if ranks > config.num_key_value_heads:
        raise UsageError(
            f"{header.path} has {config.num_key_value_heads} key and value heads, "
            f"too few for {ranks} ranks"
        )
    rows = partial(Shard, "rows", rank, ranks)
    queries = config.num_attention_heads // config.num_key_value_heads
    shards = {"token_embd.weight": rows(), names["lm_head.weight"]: rows()}
    for index in range(config.num_hidden_layers):
        for block in header.architecture.blocks:
            first, *others, last = (
                names[f"model.layers.{index}.{block.name}.{name}.weight"].removesuffix("weight")
                for name in (*block.inputs, block.output)
            )
            output, by_heads = header.tensors[f"{last}weight"], block.split == "heads"
            # A cut in the output's columns must fall between groups of heads and between blocks.
            group_width = queries * config.head_dim if by_heads else 1
            unit = math.lcm(group_width, output.type.block_weights)
            if output.cols >= unit * ranks or not by_heads:
                shards[output.name] = Shard("cols", rank, ranks, unit)
            else:
                unit, shards[f"{last}*"] = group_width, rows()
            shards[f"{first}*"] = rows(unit)
            shards |= {f"{name}*": rows(unit // queries if by_heads else unit) for name in others}
    return shards


def parallelize(model: Any, architecture: Architecture, group: dist.ProcessGroup) -> None:
    """For a model with fused layers, whose weights were loaded by `plan_shards`."""

    def by_rows(linear: Any, gather: bool = False) -> ColumnParallelLinear:
        return ColumnParallelLinear(linear.qpack, linear.bias, group=group, gather=gather)

    body = model.model
    body.embed_tokens = ParallelEmbedding(
        body.embed_tokens.qpack, model.dtype, model.config.vocab_size, group
    )
    model.lm_head = by_rows(model.lm_head, gather=True)
    for layer in body.layers:
        for block in architecture.blocks:
            parent = getattr(layer, block.name)
            fused, output = getattr(parent, block.fused), getattr(parent, block.output)
            if output.out_features == model.config.hidden_size:
                output = RowParallelLinear(output.qpack, output.bias, group=group)
            else:
                heads = Gather(fused.qpack.weights[0], group)
                output = nn.Sequential(heads, by_rows(output, gather=True))
            setattr(parent, block.fused, part := by_rows(fused))
            hide_from_all_linear(part)
            setattr(parent, block.output, output)
