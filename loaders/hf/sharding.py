"""Split a Llama or a Qwen among ranks: by heads, by the MLP's width and by vocabulary."""

import math
from typing import Any

import torch.distributed as dist
from torch import nn

from qpack.format_spec.base.errors import UsageError
from ..parts import Shard
from ..torch.parallel import ColumnParallelLinear, Gather, ParallelEmbedding, RowParallelLinear
from .header import Header


def plan_shards(header: Header, config: Any, rank: int, ranks: int) -> dict[str, Shard]:
    if config.model_type == "gpt2":
        raise UsageError(f"{header.path} is a 'gpt2'; only Llama and Qwen split among ranks")
    if ranks > config.num_key_value_heads:
        raise UsageError(
            f"{header.path} has {config.num_key_value_heads} key and value heads, "
            f"too few for {ranks} ranks"
        )

    def rows(multiple: int = 1) -> Shard:
        return Shard("rows", rank, ranks, multiple)

    queries = config.num_attention_heads // config.num_key_value_heads
    group_width = queries * config.head_dim
    shards = {"token_embd.weight": rows()}
    if not config.tie_word_embeddings:
        shards["output.weight"] = rows()
    for index in range(config.num_hidden_layers):
        layer = f"blk.{index}"
        output, down = (header.tensors[f"{layer}.{n}.weight"] for n in ("attn_output", "ffn_down"))
        # A cut in the output's columns must fall between groups of heads and between blocks.
        unit = math.lcm(group_width, output.type.block_weights)
        if output.cols >= unit * ranks:
            shards[output.name] = Shard("cols", rank, ranks, unit)
        else:
            unit = group_width
            shards[f"{layer}.attn_output.*"] = rows()
        shards[f"{layer}.attn_q.*"] = rows(unit)
        shards[f"{layer}.attn_[kv].*"] = rows(unit // queries)
        shards[down.name] = Shard("cols", rank, ranks)
        shards[f"{layer}.ffn_gate.*"] = shards[f"{layer}.ffn_up.*"] = rows(down.type.block_weights)
    return shards


def parallelize(model: Any, group: dist.ProcessGroup) -> None:
    """For a model with fused layers, whose weights were loaded by `plan_shards`."""

    def by_rows(linear: Any, gather: bool = False) -> nn.Module:
        return ColumnParallelLinear(linear.qpack, linear.bias, group=group, gather=gather)

    def by_cols(linear: Any) -> nn.Module:
        return RowParallelLinear(linear.qpack, linear.bias, group=group)

    body = model.model
    body.embed_tokens = ParallelEmbedding(
        body.embed_tokens.qpack, model.dtype, model.config.vocab_size, group
    )
    model.lm_head = by_rows(model.lm_head, gather=True)
    for layer in body.layers:
        attention, mlp = layer.self_attn, layer.mlp
        if attention.o_proj.out_features == model.config.hidden_size:
            attention.o_proj = by_cols(attention.o_proj)
        else:
            heads = Gather(attention.qkv_proj.qpack.weights[0], group)
            attention.o_proj = nn.Sequential(heads, by_rows(attention.o_proj, gather=True))
        attention.qkv_proj = by_rows(attention.qkv_proj)
        mlp.gate_up_proj, mlp.down_proj = by_rows(mlp.gate_up_proj), by_cols(mlp.down_proj)
