"""A Q4_K_M model of Llama-3-8B's shape or Qwen3-30B-A3B's, with random weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES, type_by_name
from qpack.loaders.operators.number_formats import encoded
from qpack.loaders.quant.samples import random_blocks

HEAD_SIZE = 128


@dataclass(frozen=True)
class ModelSizes:
    """By default, Llama-3-8B's.

    With `experts`, it is a Qwen3-MoE, and `hidden` is the width of one expert.
    """

    layers: int = 32
    width: int = 4096
    key_width: int = 1024
    hidden: int = 14336
    embedding_rows: int = 128_256
    tokens: int = 128_256
    merges: int = 280_147
    query_width: int | None = None
    experts: int = 0
    experts_used: int = 0


LLAMA_3_8B = ModelSizes()
QWEN3_30B_A3B = ModelSizes(
    layers=48,
    width=2048,
    key_width=512,
    hidden=768,
    embedding_rows=151_936,
    query_width=4096,
    experts=128,
    experts_used=8,
)


def random_tensor(type_name: str, shape: Sequence[int], rng: np.random.Generator) -> Bytes:
    """A tensor of random quants with small, finite scales, shaped [..., row bytes]."""
    kind = type_by_name(type_name)
    if kind.block_weights == 1:
        values = rng.standard_normal(shape, np.float32)
        return encoded(values, WEIGHT_DTYPES[type_name]).view(np.uint8)
    blocks = random_blocks(kind, math.prod(shape[:-1]), shape[-1], rng)
    return blocks.reshape(*shape[:-1], -1)


def list_tensors(sizes: ModelSizes) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's type and shape. The output layer and half of attn_v and ffn_down are Q6_K."""
    width = sizes.width
    queries = sizes.query_width or sizes.width
    suffix = "_exps" if sizes.experts else ""
    experts = [sizes.experts] if sizes.experts else []
    tensors = {"token_embd": ("Q4_K", [sizes.embedding_rows, width])}
    for layer in range(sizes.layers):
        sensitive = "Q6_K" if layer % 2 else "Q4_K"
        parts = {
            "attn_norm": ("F32", [width]),
            "attn_q": ("Q4_K", [queries, width]),
            "attn_k": ("Q4_K", [sizes.key_width, width]),
            "attn_v": (sensitive, [sizes.key_width, width]),
            "attn_output": ("Q4_K", [width, queries]),
            "ffn_norm": ("F32", [width]),
            f"ffn_gate{suffix}": ("Q4_K", [*experts, sizes.hidden, width]),
            f"ffn_up{suffix}": ("Q4_K", [*experts, sizes.hidden, width]),
            f"ffn_down{suffix}": (sensitive, [*experts, width, sizes.hidden]),
        }
        if sizes.experts:
            parts |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], ("F32", [HEAD_SIZE]))
            parts["ffn_gate_inp"] = ("F32", [sizes.experts, width])
        tensors |= {f"blk.{layer}.{name}": part for name, part in parts.items()}
    tensors |= {"output_norm": ("F32", [width]), "output": ("Q6_K", [sizes.embedding_rows, width])}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def write_model(path: Path, sizes: ModelSizes, with_tokenizer: bool = True) -> None:
    """Write the GGUF. llama.cpp takes it only without the made-up tokenizer."""
    writer = gguf.GGUFWriter(path, "qwen3moe" if sizes.experts else "llama")
    writer.add_name("random weights")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(1 << 16)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.hidden)
    writer.add_head_count((sizes.query_width or sizes.width) // HEAD_SIZE)
    writer.add_head_count_kv(sizes.key_width // HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    if sizes.experts:
        writer.add_key_length(HEAD_SIZE)
        writer.add_value_length(HEAD_SIZE)
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(sizes.experts_used)
        writer.add_expert_feed_forward_length(sizes.hidden)
    if with_tokenizer:
        writer.add_token_list([f"t{i}" for i in range(sizes.tokens)])
        writer.add_token_merges([f"t{i} t" for i in range(sizes.merges)])
    else:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(sizes.embedding_rows)

    tensors = list_tensors(sizes)
    for name, (type_name, shape) in tensors.items():
        kind = type_by_name(type_name)
        in_bytes = [*shape[:-1], shape[-1] // kind.block_weights * kind.block_bytes]
        raw_dtype = gguf.GGMLQuantizationType[type_name]
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for type_name, shape in tensors.values():
        writer.write_tensor_data(random_tensor(type_name, shape, rng))
    writer.close()
