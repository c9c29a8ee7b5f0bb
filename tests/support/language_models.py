"""Tiny language models as GGUF files, each with the transformers model that it was written from."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from testing.models import random_blocks

FIXTURE = Path(__file__).parents[2] / "fixtures" / "tiny-llama-Q4_K_M.gguf"
PROMPT = "My neighbour repairs old clocks"
RECITED = ", and none of them agree about the time."

BYTE_TOKENS = sorted(pre_tokenizers.ByteLevel.alphabet())
TOKENS = ["<s>", "</s>", *BYTE_TOKENS, "he", "Ġt", "Ġthe"]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3, 3] + [1] * (len(TOKENS) - 2),
    "tokenizer.ggml.merges": ["h e", "Ġ t", "Ġt he"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
}
IDS = torch.from_numpy(np.random.default_rng(0).integers(2, len(TOKENS), (2, 24)))

_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}
_GPT2_SIZES = {"n_embd": 128, "n_inner": 512, "n_layer": 2, "n_head": 4, "n_positions": 1024}
_ARCHITECTURES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}


@dataclass
class Written:
    path: Path
    reference: transformers.PreTrainedModel


def write_model(
    folder, name="llama", *, types=None, metadata=None, tensors=None, split_every=0, **settings
):
    """`settings` configure the model. In `metadata` and `tensors`, None leaves an item out.

    `types` maps ends of tensor names to types; other matrices are Q8_0. One of `tensors` is an
    array, or its bytes and their type.
    """
    sizes = _GPT2_SIZES if name == "gpt2" else _SIZES
    common = {"vocab_size": len(TOKENS), "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(
        name, **common | {"tie_word_embeddings": name == "gpt2"} | sizes | settings
    )
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    # As llama.cpp's converter does, this calls Mistral a Llama.
    name = "llama" if name == "mistral" else name
    path = folder / f"{name}.gguf"
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split_every)
    for key, value in (_metadata(name, config) | TOKENIZER | (metadata or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    extras = {k: (v, None) if isinstance(v, np.ndarray) else v for k, v in (tensors or {}).items()}
    for key, item in (dict(_fill(reference, name, types or {})) | extras).items():
        if item is not None:
            writer.add_tensor(key, item[0], raw_dtype=item[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Written(writer.format_shard_names(path)[0], reference)


def _metadata(name, config):
    values = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if name == "gpt2":
        values["feed_forward_length"] = config.n_inner
        values["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        values["vocab_size"] = config.vocab_size
        values["feed_forward_length"] = config.intermediate_size
        values["attention.head_count_kv"] = config.num_key_value_heads
        values["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
        values["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
        if name == "llama":
            values["rope.dimension_count"] = config.head_dim
        if name != "qwen2":
            values["attention.key_length"] = values["attention.value_length"] = config.head_dim
    return {"general.name": "tiny"} | {f"{name}.{key}": value for key, value in values.items()}


def _fill(reference, name, types):
    """Gives the model random weights that survive quantizing, and yields them as GGUF has them."""
    config = reference.config
    rng = np.random.default_rng(0)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[name], config.num_hidden_layers)
    for seed, (parameter, values) in enumerate(reference.named_parameters()):
        tensor = names.get_name(parameter, [".weight", ".bias"])
        if name == "gpt2" and ".c_" in parameter and values.ndim == 2:
            values = values.T
        if values.ndim == 1:
            mean = tensor.endswith("norm.weight")
            kind = "F32"
            data = rng.normal(mean, 0.3, values.shape).astype(np.float32)
        else:
            kind = next((t for end, t in types.items() if tensor.endswith(f"{end}.weight")), "Q8_0")
            if kind.endswith("_K"):
                data = random_blocks(kind, *values.shape, seed=seed).data
            else:
                # Large enough that attention is sharp, so a wrong rotation shows.
                drawn = rng.normal(0, 1.5 * values.shape[1] ** -0.5, values.shape)
                data = gguf.quantize(drawn.astype(np.float32), gguf.GGMLQuantizationType[kind])
        kind = gguf.GGMLQuantizationType[kind]
        values.detach().copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if name in ("llama", "granite") and (".attn_q." in tensor or ".attn_k." in tensor):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(data.shape)
        yield tensor, (data, kind)


def logits_of(model, ids=IDS):
    with torch.no_grad():
        return model(ids.to(model.device)).logits.float().cpu()


def mean_divergence(expected, found):
    """Kullback-Leibler, of the next token, averaged over positions."""
    expected = expected.double().log_softmax(-1)
    found = found.double().log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def load_with_transformers(path):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )


def paths_of(model):
    """Of the quantized tensors."""
    return {w.path for w in model.qpack.values() if w.type not in ("F32", "F16", "BF16")}


def greedy(model, prompt, count):
    """With no cache at all."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(logits_of(model, torch.tensor([ids]))[0, -1].argmax().item())
    return ids[len(prompt) :]
