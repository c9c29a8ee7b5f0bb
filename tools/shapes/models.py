"""The keys and tensors of each model, with the types of its usual download."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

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
        tensors += [replace(tensor, name=f"blk.{index}.{tensor.name}") for tensor in layer]
    return tensors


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


MODELS: dict[str, Callable[[], Model]] = {
    "qwen3-1.7b": _qwen3,
    "qwen3.5-2b": partial(_qwen35, 24, heads=8, value_heads=16, tokens=248_320, is_moe=False),
    "gemma4-e2b": _gemma4,
    "qwen3.5-moe": partial(_qwen35, 8, heads=16, value_heads=32, tokens=49_664, is_moe=True),
    "gpt-oss": _gpt_oss,
}
