"""Sparse GGUFs with published models' metadata and tensor shapes, and weights that are zero."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np

from qpack.loaders.models import tensor_map
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams


@dataclass(frozen=True)
class Outline:
    """`marks` are tensors whose presence decides which others the architecture expects."""

    architecture: str
    vocabulary: int
    keys: dict
    marks: tuple[str, ...] = ("output.weight",)
    expert_type: str = "Q4_K"


def _keys(layers: int, width: int, heads: int, kv_heads: object, head: int, **more: object) -> dict:
    """In `more`, __ stands for a dot."""
    keys = {"block_count": layers, "embedding_length": width, "context_length": 131072}
    sizes = {
        "head_count": heads,
        "head_count_kv": kv_heads,
        "key_length": head,
        "value_length": head,
    }
    keys |= {f"attention.{name}": value for name, value in sizes.items()}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
    return keys | {name.replace("__", "."): value for name, value in more.items()}


def _experts(count: int, used: int, width: int) -> dict:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


_SLIDES = ([True] * 5 + [False]) * 5
QWEN3_30B = Outline(
    "qwen3moe",
    151_936,
    _keys(48, 2048, 32, 4, 128, feed_forward_length=6144) | _experts(128, 8, 768),
)
GEMMA3_27B = Outline(
    "gemma3",
    262_208,
    _keys(62, 5376, 32, 16, 128, feed_forward_length=21504, attention__sliding_window=1024),
    marks=(),
)
GPT_OSS_20B = Outline(
    "gpt-oss",
    201_088,
    _keys(24, 2880, 64, 8, 64, feed_forward_length=2880, attention__sliding_window=128)
    | _experts(32, 4, 2880),
    expert_type="MXFP4",
)
GEMMA4_26B = Outline(
    "gemma4",
    262_144,
    _keys(30, 2816, 16, [8 if slides else 2 for slides in _SLIDES], 512, feed_forward_length=2112)
    | {"attention.sliding_window": 1024, "attention.sliding_window_pattern": _SLIDES}
    | {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    | _experts(128, 8, 704),
    marks=("blk.0.ffn_gate_inp.weight", "blk.5.attn_k.weight"),
)
QWEN3_6_35B = Outline(
    "qwen35moe",
    248_320,
    _keys(40, 2048, 16, 2, 256, rope__dimension_count=64, expert_shared_feed_forward_length=512)
    | {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    | {"ssm.time_step_rank": 32, "ssm.inner_size": 4096}
    | _experts(256, 8, 512),
)
QWEN4_35B = Outline(
    "qwen4exp",
    248_320,
    QWEN3_6_35B.keys
    | {"hyper_connection.count": 4, "hyper_connection.low_rank": 320}
    | {"attention.indexer.head_count": 4, "attention.indexer.key_length": 256}
    | {"attention.indexer.top_k": 2048, "attention.compress_ratios": [0, 0, 0, 4] * 10}
    | {"ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4}
    | {"ple.layer_multipliers": [3, 5, 7], "ple.eos_token_id": 0}
    # The table's size changes no launch, so all its heads share a few rows.
    | {"ple.head_offsets": [0] * 16, "ple.head_vocab_sizes": [61] * 16}
    | {"embedding_length_per_layer_input": 128},
    marks=("output.weight", "per_layer_token_embd.weight"),
)
INKLING2_MINI = Outline(
    "inkling2_loop",
    201_024,
    _keys(24, 2304, 24, 8, 128, vocab_size_unpadded=200_058, final_logit_softcapping=30.0)
    | {"attention.sliding_window": 1024, "attention.sliding_window_pattern": _SLIDES[:24]}
    | {"attention.relative_length": 16, "attention.relative_extent": 1024}
    | {"attention.qk_clip": 22.6, "attention.relative_clip": 8.0}
    | {"attention.log_scale_floor": 8192, "attention.log_scale_alpha": 0.1}
    | {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0}
    | {"shortconv.l_cache": 4, "attn_res.block_size": 6}
    | {"loop.start": 6, "loop.end": 18, "loop.count": 3, "loop.gate_rank": 64}
    | _experts(128, 8, 1152),
)


def shrunk(outline: Outline, **changes: object) -> Outline:
    """The same layers and heads, but narrow, and with few experts and tokens."""
    widths = {
        name: 256 for name in outline.keys if name.endswith(("embedding_length", "forward_length"))
    }
    few = {"expert_count": 12} if "expert_count" in outline.keys else {}
    if "vocab_size_unpadded" in outline.keys:
        few["vocab_size_unpadded"] = 60
    return replace(outline, vocabulary=64, keys=outline.keys | widths | few | changes)


def write_outline(folder: Path, outline: Outline) -> Path:
    keys = {f"{outline.architecture}.{name}": value for name, value in outline.keys.items()}
    writer = gguf.GGUFWriter(path := folder / f"{outline.architecture}.gguf", outline.architecture)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    sizes = {}
    rope = np.ones(0, np.float32)
    for name, shape, kind in _tensors(outline, keys):
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind := gguf.GGMLQuantizationType[kind])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
        sizes[name] = gguf.GGUFWriter.ggml_pad(math.prod(in_bytes), writer.data_alignment)
        rope = np.ones(shape, np.float32) if name == "rope_freqs.weight" else rope
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        start = gguf.GGUFWriter.ggml_pad(file.seek(0, 2), writer.data_alignment)
        file.truncate(start + sum(sizes.values()))
        if rope.size:
            file.seek(start + sum(list(sizes.values())[: list(sizes).index("rope_freqs.weight")]))
            file.write(rope.tobytes())
    return path


def _tensors(outline: Outline, keys: dict):
    """Each tensor's name, shape and type, which is roughly that of a Q4_K_M."""
    layers = [f"blk.{i}.attn_norm.weight" for i in range(outline.keys["block_count"])]
    mark = SimpleNamespace(rows=outline.vocabulary, nbytes=1)
    marks = dict.fromkeys(["token_embd.weight", *layers, *outline.marks], mark)
    header = Header("", keys | {"general.architecture": outline.architecture}, marks)
    roles = {
        place.full_name(role.tensor): (place, role)
        for place, _, role in tensor_map._specs(read_hparams(header))
    }
    for name, (place, role) in roles.items():
        shape = tuple(place[size] for size in role.shape.split()) or (1,)
        kind = "F32"
        if role.kind in ("matrix", "table", "experts") and not re.search("gate_inp|_ctrl_", name):
            is_sensitive = (place.layer or 0) % 2 == 0 and ("attn_v" in name or "ffn_down" in name)
            kind = "Q6_K" if is_sensitive or place.layer is None else "Q4_K"
            if role.kind == "experts" and outline.expert_type != "Q4_K":
                kind = outline.expert_type
            kind = "Q8_0" if shape[-1] % 256 and kind.endswith("_K") else kind
        yield name, shape, kind
