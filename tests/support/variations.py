"""Other keys and tensors with which real files describe the same model as a tiny one."""

import numpy as np


def layers_with(tensors, name):
    return [key.removesuffix(name) for key in list(tensors) if key.endswith(f".{name}")]


def merging(*groups):
    """Each group is a tensor's name, and those whose rows it takes in every layer."""

    def change(tensors):
        for merged, *parts in groups:
            layers = layers_with(tensors, parts[-1])
            assert layers
            for layer in layers:
                arrays = [tensors.pop(layer + part) for part in parts]
                tensors[layer + merged] = np.concatenate(arrays, max(arrays[0].ndim - 2, 0))

    return change


def split_qkv(tensors):
    for layer in layers_with(tensors, "attn_qkv.weight"):
        parts = np.split(tensors.pop(f"{layer}attn_qkv.weight"), [256, 384])
        tensors |= {f"{layer}attn_{x}.weight": part for x, part in zip("qkv", parts, strict=True)}


def add_axes(tensors):
    tensors |= {name: values[None] for name, values in tensors.items()}


def one_kv_b(tensors):
    for layer in layers_with(tensors, "attn_k_b.weight"):
        keys, values = (tensors.pop(f"{layer}attn_{x}_b.weight") for x in "kv")
        joined = np.concatenate([keys.swapaxes(1, 2), values], 1)
        tensors[f"{layer}attn_kv_b.weight"] = joined.reshape(-1, joined.shape[-1])


def one_ssm_in(tensors):
    for layer in layers_with(tensors, "attn_gate.weight"):
        qkv, z = (tensors.pop(f"{layer}attn_{x}.weight") for x in ("qkv", "gate"))
        by_key_head = [part.reshape(4, -1, 256) for part in (*np.split(qkv, [128, 256]), z)]
        tensors[f"{layer}ssm_in.weight"] = np.concatenate(by_key_head, 1).reshape(-1, 256)


def spare_keys(tensors):
    for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
        tensors |= {f"blk.{i + 2}.{name}": tensors[f"blk.{i}.{name}"] for i in (0, 1)}


QKV, QKV_BIAS = ([f"attn_{x}.{end}" for x in ("qkv", *"qkv")] for end in ("weight", "bias"))
GATE_UP = [f"ffn_{part}_exps.weight" for part in ("gate_up", "gate", "up")]
QKV_GATE = ("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight")
BETA_ALPHA = ("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight")
OLD_LATENT = {
    **dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla"]),
    **{"attention.key_length": 96, "attention.value_length": 64, "attention.head_count_kv": 4},
}
SAME_MODEL = {
    "both merged pairs": ("qwen3_5_text", {}, merging(QKV_GATE, BETA_ALPHA)),
    "one merged pair": ("other/qwen3_5_text", {}, merging(BETA_ALPHA)),
    "one QKV with gates": ("other/qwen3_5_text", {}, merging(QKV)),
    "one QKV and one bias": ("other/llama", {}, merging(QKV, QKV_BIAS)),
    "one QKV and three biases": ("other/llama", {}, merging(QKV)),
    "one QKV in Gemma 4": ("gemma4_text", {}, merging(QKV)),
    "Phi-3's QKV apart": ("phi3", {}, split_qkv),
    "one stack for gate and up": ("other/qwen3_next", {}, merging(GATE_UP)),
    "Qwen3-Next's old input": ("qwen3_next", {}, one_ssm_in),
    "DeepSeek's old kv_b": ("deepseek_v3", OLD_LATENT, one_kv_b),
    "keys of layers that reuse others": ("gemma4_text", {}, spare_keys),
    "size one, latent": ("other/deepseek_v3", {}, add_axes),
    "size one, hybrid": ("other/qwen3_next", {}, add_axes),
    "size one, biased": ("gpt_oss", {}, add_axes),
    "lists": ("qwen3_moe", {"expert_used_count": [2, 2], "attention.head_count": [4, 4]}, None),
    "no list of recurrent layers": ("other/qwen3_next", {"attention.recurrent_layers": None}, None),
    "no dense width": ("qwen3_5_moe_text", {"feed_forward_length": None}, None),
    "no rope pattern": ("smollm3", {"attention.rope_pattern": None}, None),
    "idle keys": ("other/llama", {"logit_scale": 1.0, "pooling_type": 0, "expert_count": 0}, None),
}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
