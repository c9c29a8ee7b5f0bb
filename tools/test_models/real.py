"""Build GGUFs of published models, quantized by llama.cpp's own quantizer.

    python -m tools.test_models.real OUT NAME[:TYPE,TYPE] ...

    smollm2-135m   105 MB  rows of 576: mostly Q5_0, with Q4_K, Q6_K and Q8_0
    gpt2            91 MB  Q4_K and Q6_K, biases, an output layer of 50,257 rows
    smollm2-1.7b   1.1 GB  a Llama in Q4_K and Q6_K
    granite-1b-moe 822 MB  MoE: 8 of 32 experts for each token, in Q4_K and Q6_K

Each becomes OUT/NAME-TYPE.gguf, by default in Q4_K_M. The weights come from the Hugging Face Hub.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from .llama_cpp import run

HUB = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite-1b-moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
KINDS = {  # model type: llama.cpp's architecture and its name for the way text is split
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "gpt2": (gguf.MODEL_ARCH.GPT2, "gpt-2"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
}


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab, key=vocab.__getitem__)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def interleave_rope_halves(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """GGUF stores a Llama head's rotary pairs side by side; Hugging Face stores two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_f16(repo: str, path: Path) -> None:
    import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
    from huggingface_hub import snapshot_download
    from safetensors import safe_open

    wanted = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    folder = Path(snapshot_download(repo, allow_patterns=wanted))
    config = json.loads((folder / "config.json").read_text())
    arch, pre = KINDS[config["model_type"]]
    writer = gguf.GGUFWriter(path, config["model_type"], use_temp_file=True)
    writer.add_name(repo.split("/")[1])
    if arch != gguf.MODEL_ARCH.GPT2:
        layers = config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_rope_dimension_count(config["hidden_size"] // heads)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_vocab_size(config["vocab_size"])
    else:
        layers = config["n_layer"]
        heads = config["n_head"]
        writer.add_context_length(config["n_ctx"])
        writer.add_embedding_length(config["n_embd"])
        writer.add_feed_forward_length(4 * config["n_embd"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    if arch == gguf.MODEL_ARCH.GRANITE_MOE:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    add_tokenizer(writer, folder, pre)

    names = gguf.get_tensor_name_map(arch, layers)
    with safe_open(folder / "model.safetensors", "numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118
            if name.endswith(".attn.bias"):  # GPT-2's causal mask, not a weight
                continue
            weight = tensors.get_tensor(name).astype(np.float32)
            if name.endswith("q_proj.weight"):
                weight = interleave_rope_halves(weight, heads)
            elif name.endswith("k_proj.weight"):
                weight = interleave_rope_halves(weight, config["num_key_value_heads"])
            elif name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
                weight = weight.T
            elif name.endswith("input_linear.weight"):  # each expert's gate rows, then its up rows
                for part, half in zip(("gate", "up"), np.split(weight, 2, axis=1), strict=True):
                    gguf_name = f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"
                    writer.add_tensor(gguf_name, np.ascontiguousarray(half, np.float16))
                continue
            exact = weight.ndim == 1 or "wpe" in name or "router" in name
            dtype = np.float32 if exact else np.float16
            own_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert own_name is not None, name
            writer.add_tensor(own_name, np.ascontiguousarray(weight, dtype))
    finish(writer)


def main(out: Path, *wanted: str) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for argument in wanted:
        name, _, types = argument.partition(":")
        f16 = out / f"{name}.f16"
        partial = out / f"{name}.partial"
        f16.unlink(missing_ok=True)
        for kind in (types or "Q4_K_M").split(","):
            if not (target := out / f"{name}-{kind}.gguf").exists():
                if not f16.exists():
                    write_f16(HUB[name], f16)
                run("llama-quantize", f16, partial, kind)
                partial.rename(target)
            print(target)
        f16.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
