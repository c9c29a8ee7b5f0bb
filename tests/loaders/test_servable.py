"""The verdict of `inspect` and `check`, which have no torch, against `from_pretrained` itself."""

import gguf
import numpy as np
import pytest

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.operators.batch import PAGE_TOKENS
from tests.support.commands import run, run_json
from tests.support.files import forge
from tests.support.files.artifacts import convert
from tests.support.language_models import IDS, write_model

pytestmark = pytest.mark.torch
VECTOR = np.ones(128, np.float32)
GRANITE = {"granite.logit_scale": 1.0}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("gpt2", "granite", "llama", "qwen2", "qwen3")),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "head_dim": 64}),
    ],
)
def test_each_architecture_s_tensors_and_cache(tmp_path, name, settings):
    """The engine's cache grows by pages, so the text fills a whole one."""
    settings = settings | {"max_position_embeddings": PAGE_TOKENS}
    path = write_model(tmp_path, name, metadata=GRANITE, **settings).path
    found = run_json("check", path, "--context", PAGE_TOKENS)
    assert (found["servable"], found["why_not_servable"]) == (True, "")
    ids = IDS.new_ones((1, PAGE_TOKENS))
    cache = from_pretrained(path, "cpu")[0](ids, use_cache=True).past_key_values
    items = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert found["cache_bytes"] == 2 * items


@pytest.mark.parametrize(
    "options",
    [
        {"metadata": {"general.architecture": "mamba"}},
        {"metadata": {"llama.expert_count": 8}},
        {"metadata": {"llama.block_count": 1}},
        {"metadata": {"llama.rope.scaling.type": "longrope"}},
        {"metadata": {"llama.rope.scaling.attn_factor": -1.0}},
        {"metadata": {"tokenizer.ggml.model": "bert"}},
        {"metadata": {"tokenizer.ggml.pre": "newer"}},
        {"metadata": {"tokenizer.ggml.merges": ["x y"]}},
        {"metadata": {"tokenizer.chat_template": 3}},
        {"tensors": {"blk.1.ffn_up.weight": None}},
        {"tensors": {"blk.0.attn_k.bias": VECTOR}},
        {"tensors": {"rope_freqs.weight": 0 * VECTOR[:16]}},
        {"tensors": {"output.bias": VECTOR}},
        {"tensors": {"output_norm.weight": VECTOR[:64]}},
        {"tensors": {"rope_freqs.weight": VECTOR}},
        {"name": "qwen3", "tensors": {f"blk.{i}.attn_q_norm.weight": None for i in (0, 1)}},
        {"name": "gpt2", "tensors": {"output_norm.bias": None}},
        {"name": "gpt2", "tensors": {f"blk.{i}.ffn_up.bias": None for i in (0, 1)}},
        {
            "head_dim": 64,
            "tensors": {
                "blk.0.attn_output.weight": (
                    np.zeros((128, 292), "u1"),
                    gguf.GGMLQuantizationType.Q8_K,
                )
            },
        },
    ],
    ids=lambda options: next(iter(options.get("metadata") or options["tensors"])),
)
def test_a_refusal_has_the_same_reason(tmp_path, options):
    path = write_model(tmp_path, **options).path
    with pytest.raises(qpack.QpackError) as caught:
        from_pretrained(path, "cpu")
    for file in (path, convert(path)):
        found = run_json("inspect", file)
        assert found["servable"] is False
        in_flags = str(caught.value).replace("tokenizer=", "--tokenizer")
        assert in_flags == f"cannot run {path}: {found['why_not_servable']}"
    assert f"no: {found['why_not_servable']}\n" in run("inspect", path).stdout


def test_a_source_that_is_wrong_or_missing_still_leaves_a_summary(tmp_path):
    path = write_model(tmp_path).path
    artifact = convert(path, weightless=True)
    forge.flip_bit(path, 40)
    assert run_json("inspect", artifact)["servable"] is False
    path.unlink()
    found = run_json("inspect", artifact)
    assert (found["servable"], found["context_length"], found["vocabulary"]) == (None, 64, 261)
    assert "is missing" in found["why_not_servable"]
