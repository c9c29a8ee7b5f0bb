"""The keys and tensors of each model, with the types of its usual download."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Tensor:
    name: str
    type: Type
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    """The first tensor is the embedding. `vocabulary` and `template` name files of llama.cpp's."""

    architecture: str
    keys: dict[str, object]
    tensors: list[Tensor]
    vocabulary: str
    template: str


def _type_by_layer(layer: int) -> Type:
    """Q4_K_M gives some tensors more bits in about half of the layers."""
    return Type.Q6_K if layer % 2 else Type.Q4_K


def _vectors(size: int, *names: str) -> list[Tensor]:
    return [Tensor(f"{name}.weight", Type.F32, (size,)) for name in names]


def _feed_forward(
    layer: int, width: int, inner: int, suffix: str = "", experts: tuple[int, ...] = ()
) -> list[Tensor]:
    return [
        Tensor(f"ffn_gate{suffix}.weight", Type.Q4_K, (*experts, inner, width)),
        Tensor(f"ffn_up{suffix}.weight", Type.Q4_K, (*experts, inner, width)),
        Tensor(f"ffn_down{suffix}.weight", _type_by_layer(layer), (*experts, width, inner)),
    ]


def _attention(
    layer: int, width: int, heads: int, kv_heads: int, head_size: int, is_gated: bool = False
) -> list[Tensor]:
    query_rows = 2 * heads * head_size if is_gated else heads * head_size
    return [
        Tensor("attn_q.weight", Type.Q4_K, (query_rows, width)),
        Tensor("attn_k.weight", Type.Q4_K, (kv_heads * head_size, width)),
        Tensor("attn_v.weight", _type_by_layer(layer), (kv_heads * head_size, width)),
        Tensor("attn_output.weight", Type.Q4_K, (width, heads * head_size)),
    ]


def _delta_net(layer: int, value_heads: int) -> list[Tensor]:
    qkv_rows = (32 + value_heads) * 128
    return [
        *_vectors(128, "ssm_norm"),
        Tensor("attn_qkv.weight", _type_by_layer(layer), (qkv_rows, 2048)),
        Tensor("attn_gate.weight", Type.Q4_K, (value_heads * 128, 2048)),
        Tensor("ssm_alpha.weight", Type.Q4_K, (value_heads, 2048)),
        Tensor("ssm_beta.weight", Type.Q4_K, (value_heads, 2048)),
        Tensor("ssm_conv1d.weight", Type.F32, (qkv_rows, 4)),
        Tensor("ssm_dt.bias", Type.F32, (value_heads,)),
        Tensor("ssm_a", Type.F32, (value_heads,)),
        Tensor("ssm_out.weight", Type.Q4_K, (2048, value_heads * 128)),
    ]


def _whole_model(
    layers: list[list[Tensor]], width: int, tokens: int, *outside_layers: Tensor
) -> list[Tensor]:
    tensors = [Tensor("token_embd.weight", Type.Q6_K, (tokens, width))]
    tensors += [*_vectors(width, "output_norm"), *outside_layers]
    for index, layer in enumerate(layers):
        tensors += _in_layer(index, layer)
    return tensors


def _in_layer(index: int, tensors: list[Tensor]) -> list[Tensor]:
    return [replace(tensor, name=f"blk.{index}.{tensor.name}") for tensor in tensors]


def _common_keys(
    layers: int, width: int, inner: int | list[int], heads: int, kv_heads: int, head_size: int
) -> dict[str, object]:
    return {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.freq_base": 1e6,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _qwen3() -> Model:
    layers = [
        _attention(index, 2048, 16, 8, 128)
        + _feed_forward(index, 2048, 6144)
        + _vectors(2048, "attn_norm", "ffn_norm")
        + _vectors(128, "attn_q_norm", "attn_k_norm")
        for index in range(28)
    ]
    keys = _common_keys(28, 2048, 6144, 16, 8, 128)
    return Model("qwen3", keys, _whole_model(layers, 2048, 151_936), "qwen35", "Qwen-Qwen3-0.6B")


def _qwen35(layer_count: int, heads: int, value_heads: int, tokens: int, is_moe: bool) -> Model:
    layers = []
    for index in range(layer_count):
        layer = _vectors(2048, "attn_norm", "post_attention_norm")
        if index % 4 == 3:
            layer += _attention(index, 2048, heads, 2, 256, is_gated=True)
            layer += _vectors(256, "attn_q_norm", "attn_k_norm")
        else:
            layer += _delta_net(index, value_heads)
        if is_moe:
            layer += _feed_forward(index, 2048, 512, "_exps", experts=(256,))
            layer += _feed_forward(index, 2048, 512, "_shexp")
            layer.append(Tensor("ffn_gate_inp.weight", Type.F32, (256, 2048)))
            layer += _vectors(2048, "ffn_gate_inp_shexp")
        else:
            layer += _feed_forward(index, 2048, 6144)
        layers.append(layer)
    keys = _common_keys(layer_count, 2048, 6144, heads, 2, 256) | {
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.dimension_count": 64,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * 128,
    }
    if not is_moe:
        return Model("qwen35", keys, _whole_model(layers, 2048, tokens), "qwen35", "Qwen3.5-4B")
    keys |= {
        "expert_count": 256,
        "expert_used_count": 8,
        "expert_feed_forward_length": 512,
        "expert_shared_feed_forward_length": 512,
    }
    tensors = _whole_model(layers, 2048, tokens, Tensor("output.weight", Type.Q6_K, (tokens, 2048)))
    return Model("qwen35moe", keys, tensors, "qwen35", "Qwen3.5-4B")


def _gemma4() -> Model:
    slides = [index % 5 != 4 for index in range(35)]
    inner = [6144] * 15 + [12288] * 20
    layers = []
    for index in range(35):
        head_size = 256 if slides[index] else 512
        layer = _attention(index, 1536, 8, 1, head_size)
        layer += _feed_forward(index, 1536, inner[index])
        layer += _vectors(head_size, "attn_q_norm", "attn_k_norm")
        layer += _vectors(1536, "attn_norm", "post_attention_norm")
        layer += _vectors(1536, "ffn_norm", "post_ffw_norm", "post_norm")
        layer.append(Tensor("inp_gate.weight", Type.Q4_K, (256, 1536)))
        layer.append(Tensor("proj.weight", Type.Q4_K, (1536, 256)))
        layer += _vectors(1, "layer_output_scale")
        layers.append(layer)
    keys = _common_keys(35, 1536, inner, 8, 1, 512) | {
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": 20,
        "embedding_length_per_layer_input": 256,
        "attention.sliding_window_pattern": slides,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    }
    outside_layers = [
        Tensor("per_layer_token_embd.weight", Type.Q6_K, (262_144, 8960)),
        Tensor("per_layer_model_proj.weight", Type.BF16, (8960, 1536)),
        *_vectors(256, "per_layer_proj_norm", "rope_freqs"),
    ]
    tensors = _whole_model(layers, 1536, 262_144, *outside_layers)
    return Model("gemma4", keys, tensors, "gemma-4", "google-gemma-4-31B-it")


def _gpt_oss() -> Model:
    attention = _attention(0, 2880, 64, 8, 64)
    experts = _feed_forward(0, 2880, 2880, "_exps", experts=(32,))
    matrices = [replace(matrix, type=Type.Q8_0) for matrix in attention]
    matrices += [replace(matrix, type=Type.MXFP4) for matrix in experts]
    matrices.append(Tensor("ffn_gate_inp.weight", Type.F32, (32, 2880)))
    biases = [
        Tensor(matrix.name.replace("weight", "bias"), Type.F32, matrix.shape[:-1])
        for matrix in matrices
    ]
    layer = matrices + biases
    layer += _vectors(2880, "attn_norm", "post_attention_norm") + _vectors(64, "attn_sinks")
    keys = _common_keys(6, 2880, 2880, 64, 8, 64) | {
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "attention.sliding_window": 128,
        "expert_count": 32,
        "expert_used_count": 4,
        "expert_feed_forward_length": 2880,
    }
    output = Tensor("output.weight", Type.Q8_0, (50_272, 2880))
    tensors = _whole_model([layer] * 6, 2880, 50_272, output)
    tensors[0] = replace(tensors[0], type=Type.Q8_0)
    return Model("gpt-oss", keys, tensors, "qwen35", "Qwen-Qwen3-0.6B")


def _matrix(name: str, *shape: int, kind: Type = Type.Q4_K) -> Tensor:
    """As in llama-quantize, rows that are no multiple of 256 get a type with shorter blocks."""
    if shape[-1] % 256:
        kind = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}.get(kind, kind)
    return Tensor(f"{name}.weight", kind, shape)


def _hyper_connection(name: str, down: str, down_rows: int) -> list[Tensor]:
    matrices = [_matrix(f"{name}_{down}", down_rows, 8192), _matrix(f"{name}_up", 8192, 320)]
    return matrices + _vectors(8192, f"{name}_norm")


def _qwen4() -> Model:
    """Qwen3.5's mixers and experts, with the other sizes that transformers has for Qwen4."""
    base = _qwen35(8, heads=16, value_heads=32, tokens=49_664, is_moe=True)
    norms = ("output_norm.weight", "attn_norm.weight", "post_attention_norm.weight")
    tensors = [tensor for tensor in base.tensors if not tensor.name.endswith(norms)]
    head_rows = 250_007
    tensors.append(_matrix("per_layer_token_embd", 16 * head_rows, 128))
    tensors += _hyper_connection("output_hc", "down", 320)
    for index in range(8):
        layer = _hyper_connection("hc_attn", "down_inject", 324)
        layer += _hyper_connection("hc_ffn", "down_inject", 324)
        if index % 4 == 3:
            layer.append(_matrix("indexer.q_proj", 4 * 256, 2048, kind=Type.BF16))
            layer.append(_matrix("indexer.k_proj", 256, 2048, kind=Type.BF16))
            layer += _vectors(256, "indexer.q_norm", "indexer.k_norm")
        if index == 1:
            layer += [_matrix("ple_key", 8192, 2048), _matrix("ple_value", 2048, 2048)]
            layer += _vectors(8192, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
            layer.append(_matrix("ple_conv1d", 8192, 4, kind=Type.F32))
        tensors += _in_layer(index, layer)
    keys = base.keys | {
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 256,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [0, 0, 0, 4] * 2,
        "embedding_length_per_layer_input": 128,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 49_632,
        "ple.layer_multipliers": np.array([3**27, 5**19, 7**15], np.uint64),
        "ple.head_offsets": np.arange(16, dtype=np.uint64) * head_rows,
        "ple.head_vocab_sizes": np.full(16, head_rows, np.uint64),
    }
    return replace(base, architecture="qwen4exp", keys=keys, tensors=tensors)


def _inkling_layer(index: int, slides: bool, is_looped: bool) -> list[Tensor]:
    floats = partial(_matrix, kind=Type.F32)
    layer = _attention(index, 2304, 24, 8, 128)
    layer += [
        _matrix("attn_gate", 24 * 128, 2304),
        _matrix("attn_rel", 24 * 16, 2304),
        _matrix("attn_sink_proj", 24, 2304),
        floats("attn_q_clip", 24, 128),
        floats("attn_rel_clip", 24, 16),
        floats("attn_rel_bias", 1024, 16),
        *(floats(f"attn_{part}_conv", 8 * 128, 4) for part in "kv"),
        *(floats(f"{part}_post_conv", 2304, 4) for part in ("attn", "ffn")),
        *_vectors(2304, "ffn_norm", "ffn_res_query"),
        floats("ffn_gate_inp", 128, 2304),
        _matrix("ffn_gate_up_exps", 128, 2 * 1152, 2304),
        _matrix("ffn_down_exps", 128, 2304, 1152, kind=_type_by_layer(index)),
    ]
    if index:
        layer.append(floats("attn_res_query", 1 if slides else 3, 2304))
    if slides:
        layer += _vectors(2304, "attn_norm")
    else:
        layer += _vectors(2304, *(f"attn_{part}_inp_norm" for part in "qkv"))
        layer += [_matrix(f"attn_{part}_conv_proj", 8 * 4, 2304) for part in "kv"]
    if is_looped:
        layer.append(floats("loop_msg_query", 4, 2304))
        for name in ("q", "k", "v", "ffn"):
            layer.append(floats(f"loop_{name}_ctrl_down", 64, 2 * 2304))
            layer += [floats(f"loop_{name}_ctrl_{gate}", 2304, 64) for gate in ("gain", "forget")]
    return layer


def _inkling() -> Model:
    """Its blocks have two layers, and not six. The middle two of the four run three times."""
    tokens = 67_008
    slides = [index != 5 for index in range(8)]
    layers = [_inkling_layer(index, slides[index], 2 <= index < 6) for index in range(8)]
    outside_layers = _vectors(2304, "token_embd_norm", "output_res_query")
    outside_layers.append(_matrix("output", tokens, 2304, kind=Type.Q6_K))
    keys = _common_keys(8, 2304, 1152, 24, 8, 128) | {
        "vocab_size": tokens,
        "vocab_size_unpadded": tokens,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "attention.relative_length": 16,
        "attention.relative_extent": 1024,
        "attention.qk_clip": 22.6,
        "attention.relative_clip": 8.0,
        "attention.log_scale_floor": 8192,
        "attention.log_scale_alpha": 0.1,
        "shortconv.l_cache": 4,
        "attn_res.block_size": 2,
        "expert_count": 128,
        "expert_used_count": 8,
        "expert_feed_forward_length": 1152,
        "expert_weights_scale": 8.0,
        "activation.situ_beta": 4.0,
        "activation.situ_linear_beta": 25.0,
        "final_logit_softcapping": 30.0,
        "loop.start": 2,
        "loop.end": 6,
        "loop.count": 3,
        "loop.gate_rank": 64,
    }
    tensors = _whole_model(layers, 2304, tokens, *outside_layers)
    return Model("inkling2_loop", keys, tensors, "qwen35", "Qwen-Qwen3-0.6B")


MODELS: dict[str, Callable[[], Model]] = {
    "qwen3-1.7b": _qwen3,
    "qwen3.5-2b": partial(_qwen35, 24, heads=8, value_heads=16, tokens=248_320, is_moe=False),
    "gemma4-e2b": _gemma4,
    "qwen3.5-moe": partial(_qwen35, 8, heads=16, value_heads=32, tokens=49_664, is_moe=True),
    "gpt-oss": _gpt_oss,
    "qwen4-moe": _qwen4,
    "inkling-mini": _inkling,
}
