"""PEFT's folders, against PEFT on transformers' own model, which has the original weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qpack
from testing.products import relative_error
from tests.support.llama_cpp import NAMES, Tiny
from tools.test_models.settings import TABLE
from tools.test_models.tiny import random_model

peft = pytest.importorskip("peft")
WEIGHTS = "adapter_model.safetensors"


@torch.no_grad()
def trained(name, folder, base=None, dtype=torch.float32, **settings):
    """Save a random adapter, whose values `dtype` can hold, and give PEFT's logits with it."""
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    base = random_model(name, TABLE[name]) if base is None else base
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            parameter.copy_((0.05 * torch.randn(parameter.shape, generator=generator)).to(dtype))
    model.save_pretrained(folder)
    return model(Tiny(name).ids, use_cache=False).logits[0, -1].numpy()


def check(name, lora, expected, model=None):
    tiny = Tiny(name)
    assert tiny.error(expected, "F32") > 0.02
    with qpack.LLM(model or tiny.path("F32"), "cpu", 256, lora=lora, activations="exact") as llm:
        assert relative_error(llm.logits(tiny.ids[0].tolist())[-1], expected) < 1e-4


def rewrite(folder, change):
    tensors = change(load_file(folder / WEIGHTS))
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / WEIGHTS)


@pytest.mark.parametrize("name", NAMES)
def test_all_linear_layers(name, tmp_path):
    check(name, tmp_path, trained(name, tmp_path))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe", "granitemoe", "qwen3_5_moe_text"])
def test_experts_as_parameters(name, tmp_path):
    settings = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    settings |= {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 11}}
    check(name, tmp_path, trained(name, tmp_path, target_modules=[], **settings))


@pytest.mark.filterwarnings("ignore:The following rank_pattern")
@pytest.mark.parametrize("use_rslora", [False, True])
def test_patterns_of_ranks_and_alphas(use_rslora, tmp_path):
    ranks = {"layers.1.self_attn.q_proj": 7, "^model.layers.0.mlp.up_proj": 18, "proj": 1}
    alphas = {r"layers\.0\..*[kv]_proj": 12.5, "k_proj": 1}
    settings = {"use_rslora": use_rslora, "rank_pattern": ranks, "alpha_pattern": alphas}
    check("llama", tmp_path, trained("llama", tmp_path, **settings))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "targets", "ties"),
    [
        ("llama", ["embed_tokens", "lm_head"], False),
        ("granite", ["embed_tokens"], False),
        ("granite", ["lm_head"], False),
        ("granite", ["embed_tokens"], True),
        ("gemma4_text", ["embed_tokens", "lm_head"], False),
    ],
)
def test_embeddings_and_the_output_layer_tied_or_not(name, targets, ties, tmp_path):
    expected = trained(name, tmp_path, target_modules=targets, ensure_weight_tying=ties)
    check(name, tmp_path, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_saved_embedding_must_be_the_model_s_but_for_its_quantization(tmp_path):
    trained("llama", tmp_path, target_modules=["lm_head"])
    qpack.LLM(Tiny("llama").path(), "cpu", lora=tmp_path).close()
    key = "base_model.model.lm_head.base_layer.weight"
    weight = load_file(tmp_path / WEIGHTS)[key].clone()
    for rows, cause in ((weight[:-1], "would replace it"), (weight, "cannot be resized")):
        changed = {key: torch.cat([rows, weight.mean(0, keepdim=True)])}
        rewrite(tmp_path, lambda tensors, changed=changed: tensors | changed)
        with pytest.raises(qpack.QpackError, match=f"lm_head.*{cause}"):
            qpack.LLM(Tiny("llama").path(), "cpu", lora=tmp_path)


def test_bfloat16_from_a_multimodal_model_with_a_bom_and_by_its_file_s_name(tmp_path):
    expected = trained("gemma3_text", tmp_path, dtype=torch.bfloat16)
    tower = "base_model.model.model.vision_tower.encoder.layers.0.mlp.fc1"
    untrained = {
        f"{tower}.lora_A.weight": torch.ones(3, 8),
        f"{tower}.lora_B.weight": torch.zeros(8, 3),
    }
    rewrite(
        tmp_path,
        lambda tensors: (
            {
                key.replace(".layers.", ".language_model.layers.", 1): value.bfloat16()
                for key, value in tensors.items()
            }
            | untrained
        ),
    )
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    check("gemma3_text", tmp_path / WEIGHTS, expected)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("llama", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3_moe", {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}),
        (
            "qwen3_5_text",
            {
                "attn_qkv_gate": ("attn_qkv", "attn_gate"),
                "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
            },
        ),
    ],
)
def test_a_file_that_fuses_projections(name, fused, tmp_path):
    def fuse(tensors):
        for whole, parts in fused.items():
            rows = [tensors.pop(f"blk.0.{part}.weight") for part in parts]
            tensors[f"blk.0.{whole}.weight"] = np.concatenate(rows, -2)

    check(name, tmp_path, trained(name, tmp_path), Tiny(name).changed(tmp_path, change=fuse))


@pytest.mark.filterwarnings("ignore:Could not find a config")
def test_the_fused_modules_of_qpack_s_own_model(tmp_path):
    base, _ = qpack.hf.from_pretrained(Tiny("llama").path("F32"), device="cpu")
    expected = trained("llama", tmp_path, base, target_modules=["qkv_proj", "gate_up_proj"])
    check("llama", tmp_path, expected)


@pytest.mark.parametrize(
    ("name", "block", "projections"),
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
@torch.no_grad()
def test_a_module_for_each_expert_as_before_transformers_5(name, block, projections, tmp_path):
    """The reference has the products added to its weights. Only two of the experts have any."""
    model = random_model(name, TABLE[name])
    mlp = model.model.layers[1].mlp
    weights = {"gate": mlp.gate.weight}
    for expert in (0, 2):
        matrices = (*mlp.experts.gate_up_proj[expert].chunk(2), mlp.experts.down_proj[expert])
        for projection, matrix in zip(projections, matrices, strict=True):
            weights[f"experts.{expert}.{projection}"] = matrix
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for module, weight in weights.items():
        a = 0.2 * torch.randn(2, weight.shape[1], generator=generator)
        b = 0.2 * torch.randn(len(weight), 2, generator=generator)
        weight += 1.5 * b @ a
        path = f"base_model.model.model.layers.1.{block}.{module}"
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    check(name, tmp_path, model(Tiny(name).ids, use_cache=False).logits[0, -1].numpy())
