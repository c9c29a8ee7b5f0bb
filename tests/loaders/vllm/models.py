"""Random GGUFs with awkward sizes: halves of their widths end inside a block of 32."""

import gguf
import numpy as np

from tests.support.language_models import TOKENIZER, TOKENS

WIDTH, INNER, HEADS, HEAD_SIZE, EXPERTS, LAYERS = 128, 160, 4, 32, 4, 2
CONTEXT = 64
_ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2}
_HEAD_NORMS = {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
_GRANITE = {
    "logit_scale": 4.0,
    "embedding_scale": 6.0,
    "residual_scale": 0.5,
    "attention.scale": 0.1,
}


def _attention(heads=HEADS, kv_heads=2):
    shared, queries = (kv_heads * HEAD_SIZE, WIDTH), heads * HEAD_SIZE
    own = {"attn_q": (queries, WIDTH), "attn_output": (WIDTH, queries)}
    return own | {"attn_k": shared, "attn_v": shared}


def _routed(inner):
    wide = dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (EXPERTS, inner, WIDTH))
    return wide | {"ffn_down_exps": (EXPERTS, WIDTH, inner), "ffn_gate_inp": (EXPERTS, WIDTH)}


def _merged(stacks):
    experts, inner, width = stacks.pop("ffn_gate_exps")
    del stacks["ffn_up_exps"]
    return stacks | {"ffn_gate_up_exps": (experts, 2 * inner, width)}


_QKV = {"attn_qkv": (WIDTH + 4 * HEAD_SIZE, WIDTH)}
_MLP = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
_PAIRS = (HEAD_SIZE // 2,)
_GEMMA = _attention() | _MLP | dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (WIDTH,))
_WINDOWS = {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}
_YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 16,
}
_QKV_BIASES = ["attn_q", "attn_k", "attn_v"]
_EXPERT_BIASES = ["ffn_up_exps", "ffn_gate_exps", "ffn_down_exps"]

# The arguments of `write`.
MODELS = {
    "llama": {"name": "llama", "layer": _attention() | _MLP, "top": {"rope_freqs": _PAIRS}},
    "qwen2": {"name": "qwen2", "layer": _attention() | _MLP, "biased": _QKV_BIASES},
    "qwen3": {"name": "qwen3", "layer": _attention() | _HEAD_NORMS | _MLP, "is_tied": True},
    "gemma2": {
        "name": "gemma2",
        "layer": _GEMMA,
        "keys": _WINDOWS | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
        "is_tied": True,
    },
    "gemma3": {
        "name": "gemma3",
        "layer": _GEMMA | _HEAD_NORMS,
        "keys": _WINDOWS | {"rope.scaling.factor": 8.0, "rope.freq_base": 1e6},
        "is_tied": True,
    },
    "phi3": {
        "name": "phi3",
        "layer": _QKV | {"ffn_up": (2 * INNER, WIDTH), "ffn_down": (WIDTH, INNER)},
        "top": {"rope_factors_short": _PAIRS, "rope_factors_long": _PAIRS},
        "keys": {"rope.scaling.original_context_length": 56, "rope.scaling.attn_factor": 1.2},
    },
    "granite": {"name": "granite", "layer": _attention() | _MLP, "keys": _GRANITE},
    "ministral3": {
        "name": "mistral3",
        "layer": _attention() | _MLP,
        "keys": _YARN | {"attention.temperature_scale": 0.3},
    },
    "smollm3": {
        "name": "smollm3",
        "layer": _attention() | _MLP,
        "keys": {"attention.rope_pattern": [True, False]},
    },
    "mixtral": {
        "name": "llama",
        "layer": _attention() | _routed(128),
        "keys": _ROUTING | {"feed_forward_length": 128},
        "biased": _EXPERT_BIASES,
    },
    "qwen3moe": {
        "name": "qwen3moe",
        "layer": _attention() | _HEAD_NORMS | _routed(96),
        "keys": _ROUTING | {"expert_feed_forward_length": 96},
        "biased": _EXPERT_BIASES,
    },
    "granitemoe": {
        "name": "granitemoe",
        "layer": _attention() | _routed(INNER),
        "keys": _ROUTING | _GRANITE,
        "is_tied": True,
    },
    "one stack for gate and up": {
        "name": "qwen3moe",
        "layer": _attention() | _HEAD_NORMS | _merged(_routed(128)),
        "keys": _ROUTING | {"expert_feed_forward_length": 128},
    },
    "six heads with one key head, and some biases": {
        "name": "llama",
        "layer": _attention(6, 1) | _MLP,
        "keys": {"attention.head_count": 6, "attention.head_count_kv": 1},
        "biased": ["attn_k", "attn_output", "ffn_up", "ffn_down", "output"],
    },
    "one matrix for attention, and a linear rope": {
        "name": "llama",
        "layer": _QKV | _MLP,
        "keys": {"rope.scaling.factor": 2.0},
        "biased": ["attn_qkv"],
    },
}


def write(
    path, name, layer, top=(), keys=(), biased=(), is_tied=False, kind="Q8_0", ending=1, general=()
):
    """`layer` and `top` give the shapes of the tensors that not every model has."""
    writer, rng = gguf.GGUFWriter(path, name), np.random.default_rng(0)
    own = {
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 2,
        "attention.key_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | dict(keys)
    for key, value in (
        {f"{name}.{key}": own[key] for key in own} | TOKENIZER | dict(general)
    ).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    writer.add_eot_token_id(ending)

    table = (len(TOKENS), WIDTH)
    layer = {"attn_norm": (WIDTH,), "attn_output": (WIDTH, WIDTH), "ffn_norm": (WIDTH,)} | layer
    shapes = {"token_embd": table, "output_norm": (WIDTH,), **dict(top)}
    shapes |= {} if is_tied else {"output": table}
    shapes |= {f"blk.{i}.{role}": shape for i in range(LAYERS) for role, shape in layer.items()}
    for module, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{module}.weight", rng.uniform(0.5, 1.5, shape).astype("float32"))
            continue
        # Large enough that attention is sharp, so that a wrong rotation shows.
        values = rng.normal(0, 1.5 * shape[-1] ** -0.5, shape).astype("float32")
        stored = gguf.GGMLQuantizationType["F32" if module.endswith("gate_inp") else kind]
        writer.add_tensor(f"{module}.weight", gguf.quantize(values, stored), raw_dtype=stored)
        if module.rpartition(".")[2] in biased:
            writer.add_tensor(f"{module}.bias", rng.normal(0, 0.3, shape[:-1]).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
