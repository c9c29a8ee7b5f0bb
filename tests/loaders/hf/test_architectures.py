"""Each record, against the logits that llama.cpp gives for a tiny model of its architecture."""

import re

import pytest
import torch
import transformers

import qpack
from qpack.hf import from_pretrained
from tests.support.language_models import logits_of, paths_of, write_model
from tests.support.llama_cpp import NAMES, OTHERS, Tiny, logits_after_a_cache

GRANITE = {"logit_scale": 6.0, "residual_scale": 0.6, "embedding_scale": 12.0}


@pytest.mark.parametrize("name", [*NAMES, *OTHERS, "recorded/lfm3"])
def test_the_logits_are_llama_cpp_s_whole_and_after_a_cache(name):
    tiny = Tiny(name)
    if name == "recorded/lfm3" and not hasattr(transformers, "Lfm3ForCausalLM"):
        with pytest.raises(qpack.QpackError, match="has no Lfm3ForCausalLM; upgrade it"):
            from_pretrained(tiny.path(), "cpu")
        return
    model, _ = from_pretrained(tiny.path(), "cpu")
    assert not [key for key, t in [*model.named_parameters(), *model.named_buffers()] if t.is_meta]
    assert tiny.error(logits_of(model, tiny.ids)[0, -1]) < tiny.tolerance
    assert tiny.error(logits_after_a_cache(model, tiny.ids)) < tiny.tolerance


@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe", "qwen3_5_text"])
def test_a_dense_an_moe_and_a_hybrid_model_run_on_the_fused_kernels(gpu, name):
    tiny = Tiny(name)
    model, _ = from_pretrained(tiny.path(), "cuda")
    assert paths_of(model) == {"replayed"} and model.dtype.itemsize == 2
    gpu.launched.clear()
    error = tiny.error(logits_after_a_cache(model, tiny.ids))
    assert any(re.match("matmul_q[46]_k_mma16", kernel) for kernel in gpu.launched)
    # Rounding the activations to 16 bits moves the logits on the CPU too, and sets the scale.
    rounded, _ = from_pretrained(tiny.path(), "cpu", dtype=model.dtype)
    assert error < 2 * tiny.error(logits_after_a_cache(rounded, tiny.ids)) < 0.1


@pytest.mark.parametrize(
    "name, arch, dtype",
    [
        ("gemma2", 80, torch.bfloat16),
        ("gpt_oss", 80, torch.bfloat16),
        ("gpt_oss", 75, torch.float32),
        ("glm4_moe", 80, torch.bfloat16),
        ("qwen3", 80, torch.float16),
    ],
)
def test_a_model_that_overflows_float16_gets_a_wider_type(interpreter, name, arch, dtype):
    interpreter(arch)
    assert from_pretrained(Tiny(name).path("F32"), "cuda")[0].dtype == dtype


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_routing_bias_is_never_rounded(name, dtype):
    model, _ = from_pretrained(Tiny(name).path(), "cpu", dtype=dtype)
    stored = model.qpack["blk.1.exp_probs_b.bias"].dequantize(torch.float32)
    assert torch.equal(model.model.layers[1].mlp.gate.e_score_correction_bias, stored)


@pytest.mark.parametrize(
    "keys, settings",
    [
        (
            GRANITE | {"attention.scale": 0.08},
            {
                "attention_multiplier": 0.08,
                "residual_multiplier": 0.6,
                "embedding_multiplier": 12.0,
            },
        ),
        ({"logit_scale": 6.0, "residual_scale": 0.0}, {"attention_multiplier": 32**-0.5}),
    ],
    ids=["all four", "absent or zero"],
)
def test_granite_s_multipliers(tmp_path, keys, settings):
    metadata = {f"granite.{key}": value for key, value in keys.items()}
    written = write_model(tmp_path, "granite", metadata=metadata, logits_scaling=6.0, **settings)
    found = logits_of(from_pretrained(written.path, "cpu")[0])
    torch.testing.assert_close(found, logits_of(written.reference), atol=2e-4, rtol=0)


def test_a_granite_without_rope_is_refused(tmp_path):
    metadata = {"granite.logit_scale": 6.0, "granite.rope.scaling.finetuned": False}
    with pytest.raises(qpack.QpackError, match=r"rope\.scaling\.finetuned' is not True"):
        from_pretrained(write_model(tmp_path, "granite", metadata=metadata).path, "cpu")
