"""What cannot be applied is refused by name."""

import json
import tempfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import qpack
from testing.adapters import write_adapter
from tests.support.tiny_architectures import tiny_file

DOWN = "blk.0.ffn_down.weight"
MODULE = "base_model.model.model.layers.0.mlp.down_proj"


def ones(*shape):
    return np.ones(shape, np.float32)


def gguf_pair(name=DOWN):
    return {f"{name}.lora_a": ones(2, 512), f"{name}.lora_b": ones(256, 2)}


def peft_pair(module=MODULE):
    return {f"{module}.lora_A.weight": ones(2, 512), f"{module}.lora_B.weight": ones(256, 2)}


def peft_folder(folder, tensors, **settings):
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def refused(lora, cause, name="llama"):
    with pytest.raises(qpack.QpackError, match=cause):
        qpack.LLM(tiny_file(name), "cpu", lora=lora)


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        (gguf_pair(), {"general.architecture": "qwen3"}, "for the architecture 'qwen3'.*'llama'"),
        (gguf_pair(), {"adapter.type": "control"}, "'adapter.type' is 'control'"),
        (gguf_pair(), {"general.type": "imatrix", "adapter.type": None}, "an importance matrix"),
        (gguf_pair(), {"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
        (gguf_pair(), {"adapter.lora.use_dora": True}, "'adapter.lora.use_dora'"),
        (gguf_pair(), {"adapter.lora.alpha": "16"}, "'adapter.lora.alpha' is '16'"),
        ({}, {}, "no LoRA matrices"),
        ({f"{DOWN}.lora_a": ones(2, 512)}, {}, "lacks 'blk.0.ffn_down.weight.lora_b'"),
        (gguf_pair("blk.2.ffn_down.weight"), {}, "no place for its 'blk.2.ffn_down"),
        (gguf_pair("blk.0.ffn_norm.weight"), {}, "no place for its 'blk.0.ffn_norm"),
        (gguf_pair("blk.0.ffn_up.weight"), {}, r"\(2, 512\), where the model needs \(2, 256\)"),
        (gguf_pair() | {f"{DOWN}.lora_a": ones(3, 512)}, {}, r"shape \(3, 512\)"),
        (gguf_pair() | {f"{DOWN}.lora_a": ones(2, 512) * np.nan}, {}, "not all finite"),
        (gguf_pair() | {"output_norm.weight": ones(256)}, {}, "'output_norm.weight' is no LoRA"),
    ],
)
def test_a_gguf(tensors, keys, cause, tmp_path):
    refused(write_adapter(tmp_path / "lora.gguf", tiny_file("llama"), tensors, keys=keys), cause)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head"),
        ({"lora_bias": True}, "trained biases"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"r": 4}, "has rank 2, but its configuration says 4"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json is wrong"),
    ],
)
def test_a_setting_of_peft_s(settings, cause, tmp_path):
    refused(peft_folder(tmp_path, peft_pair(), **settings), cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{MODULE}.lora_A.weight": ones(2, 512)}, "lacks lora_B"),
        (peft_pair(MODULE.replace(".0.", ".2.")), "no place for its 'model.layers.2.mlp"),
        (peft_pair("base_model.model.model.norm"), "no place for its 'model.norm'"),
        (peft_pair(MODULE.replace("down", "up")), r"shape \(256, 512\).*has \(512, 256\)"),
        (peft_pair() | {f"{MODULE}.base_layer.bias": ones(256)}, "trained biases"),
        (peft_pair() | {f"{MODULE}.lora_magnitude_vector": ones(256)}, "lora_magnitude_vector"),
        (peft_pair() | {f"{MODULE}.lora_A.weight": ones(2, 512, 1)}, r"shapes \(2, 512, 1\)"),
        (peft_pair() | {f"{MODULE}.lora_A.weight": np.ones((2, 512), np.int8)}, "is I8"),
    ],
)
def test_a_tensor_of_peft_s(tensors, cause, tmp_path):
    refused(peft_folder(tmp_path, tensors), cause)


def test_a_table_that_stays_in_the_file(tmp_path):
    rows, cols = qpack.load(tiny_file("gemma4_text"), "cpu")["per_layer_token_embd.weight"].shape
    table = "base_model.model.model.embed_tokens_per_layer.lora_embedding"
    lora = peft_folder(tmp_path, {f"{table}_A": ones(2, rows), f"{table}_B": ones(cols, 2)})
    refused(lora, "cannot adapt 'per_layer_token_embd.weight'", "gemma4_text")


def test_a_path_that_holds_no_whole_adapter(tmp_path):
    refused(tiny_file("llama"), "but a model")
    refused(tmp_path / "absent", "absent: No such file")
    refused(7, "lora must be a path")
    refused(tmp_path, "has no adapter_config.json")
    (tmp_path / "config.json").write_text("{}")
    refused(tmp_path, "it is a model")
    lora = write_adapter(tmp_path / "lora.gguf", tiny_file("llama"), gguf_pair())
    weights = peft_folder(tmp_path, peft_pair()) / "adapter_model.safetensors"
    for file in (lora, weights):
        file.write_bytes(file.read_bytes()[:-100])
        refused(file, file.name)
    weights.rename(weights.with_suffix(".bin"))
    refused(tmp_path, "pickle")
    (tmp_path / "adapter_config.json").write_text("{")
    refused(tmp_path, "adapter_config.json is wrong")


def test_an_adapter_leaves_no_file_behind_and_needs_none_once_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lora = write_adapter(tmp_path / "lora.gguf", tiny_file("llama"), gguf_pair())
    with qpack.LLM(tiny_file("llama"), "cpu", lora=lora) as llm:
        before = llm.logits([1, 2, 3])
        lora.unlink()
        assert not list(tmp_path.iterdir())
        assert np.array_equal(llm.logits([1, 2, 3]), before)
