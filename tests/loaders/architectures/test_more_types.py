"""Whole models in NVFP4, with its second scales, and in Q1_0."""

import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf.sharding import Split
from qpack.loaders.models.config import read_facts
from qpack.loaders.models.header import Header
from qpack.loaders.models.inventory import match_tensors
from qpack.loaders.models.verdict import why_not_served
from tests.loaders.decoding.test_architectures import assert_decodes, watched
from tests.support.language_models import logits_of
from tests.support.llama_cpp import Tiny, run_llama_cpp
from tests.support.models import Blocks, random_blocks
from tests.support.products import relative_error

pytestmark = pytest.mark.torch
TYPES = gguf.GGMLQuantizationType
# K is left out, so that a matrix without a scale is fused with two that have one.
LAYERS = r"blk\.\d+\.(attn|ffn|ssm)_(?!gate_inp|conv|k$)\w+"
PROMPT = [40, 7, 99, 12, 3]


def in_nvfp4(tiny, folder, pattern):
    """A file as the converter writes it, and one with the same weights in F32."""
    expanded = {}

    def quantize(tensors):
        for seed, (name, values) in enumerate(list(tensors.items())):
            stem = name.removesuffix(".weight")
            if not re.fullmatch(pattern, stem) or values.ndim < 2 or values.shape[-1] % 64:
                continue
            blocks = random_blocks("NVFP4", *values.shape, seed=seed)
            # Block scales near E4M3's largest, as a calibration leaves them.
            blocks.data.reshape(-1, 36)[:, :4] = blocks.data.reshape(-1, 36)[:, :4] & 0xF | 0x68
            spread = np.random.default_rng(seed).uniform(0.5, 1.5, values.shape[:-2] or 1)
            scales = np.float32(spread * values.std() / blocks.values.std())
            expanded[name] = blocks.values * scales.reshape(-1, *[1] * (values.ndim - 1))
            # It folds Gemma 4's own scale for each expert into this one.
            tensors[f"{stem}.scale"] = scales * tensors.get(f"{stem}.scale", np.float32(1))
            tensors[f"{stem}.input_scale"] = np.full_like(scales, 0.01)
            tensors[name] = blocks.data, TYPES.NVFP4

    path = tiny.changed(folder / "blocks", change=quantize)
    assert expanded
    return path, tiny.changed(folder, change=lambda tensors: tensors.update(expanded))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("llama", f"{LAYERS}|output"),
        ("granite", LAYERS),
        ("qwen3_moe", r"blk\.(0\.ffn_up|1\.ffn_\w+)_exps"),
        ("gpt_oss", LAYERS),
        ("other/gemma4_text", LAYERS),
        ("other/qwen3_5_text", LAYERS),
    ],
    ids=["llama", "granite", "some experts", "gpt_oss", "gemma4", "qwen35"],
)
def test_second_scales_in_the_model_and_in_decoding(tmp_path, name, pattern):
    tiny = Tiny(name)
    path, expanded = in_nvfp4(tiny, tmp_path, pattern)
    model, _ = from_pretrained(path, "cpu")
    found = logits_of(model, tiny.ids)[0, -1].numpy()
    assert relative_error(found, tiny.ask_llama_cpp(expanded)) < tiny.tolerance
    assert_decodes(model, *watched(model, 16), PROMPT, 3)


def test_second_scales_do_not_overflow_float16_on_a_gpu(tmp_path, gpu):
    pattern = r"blk\.1\.(attn_output|ffn_down_exps)"
    path, expanded = in_nvfp4(Tiny("qwen3_moe"), tmp_path, pattern)
    layer = from_pretrained(expanded, "cpu")[0].model.layers[1]
    model, _ = from_pretrained(path, "cuda", dtype="float16")
    own, ids = model.model.layers[1], torch.tensor([[1, 6]])
    for modules, more in [
        ((layer.self_attn.o_proj, own.self_attn.o_proj), []),
        ((layer.mlp.experts.down, own.mlp.experts.down), [ids]),
    ]:
        x = torch.linspace(-50, 50, modules[0].in_features)[None].half()
        found = modules[1](*(one.to(model.device) for one in (x, *more)))
        assert (found.float() / modules[1].scales.max()).abs().max() > 65504
        assert (
            relative_error(found.float().cpu().numpy(), modules[0](x.float(), *more).numpy()) < 1e-3
        )


def test_gradients_pass_through_second_scales(tmp_path):
    def gradient(path):
        model, _ = from_pretrained(path, "cpu")
        x = model.get_input_embeddings()(torch.tensor([PROMPT])).requires_grad_()
        model(inputs_embeds=x).logits.square().sum().backward()
        return x.grad.numpy()

    assert relative_error(*map(gradient, in_nvfp4(Tiny("mixtral"), tmp_path, LAYERS))) < 1e-4


def test_where_a_second_scale_would_be_lost_it_is_refused(tmp_path):
    tiny = Tiny("other/llama")
    path, _ = in_nvfp4(tiny, tmp_path, r"blk\.1\.ffn_up")
    assert "under vLLM, and it has the tensor 'blk.1.ffn_up.scale'" in why_not_served(
        Header.read(path, None)
    )
    facts, group = read_facts(Header.read(path, None)), SimpleNamespace(rank=int, size=lambda: 2)
    with pytest.raises(qpack.QpackError, match="that ranks share, and it has the tensor"):
        Split(facts, match_tensors(facts), group)
    for name, size, cause in [("token_embd", 1, "no use for"), ("blk.0.ffn_up", 2, "has shape")]:
        scale = {f"{name}.scale": np.ones(size, np.float32)}
        with pytest.raises(qpack.QpackError, match=cause):
            from_pretrained(tiny.changed(tmp_path, change=lambda t, s=scale: t.update(s)), "cpu")


def test_q1_0_is_decoded_as_by_llama_cpp(tmp_path):
    tiny, path, expanded = Tiny("llama"), tmp_path / "Q1_0.gguf", tmp_path / "F32.gguf"
    run_llama_cpp("quantize", "--pure", tiny.path("F32"), path, "Q1_0", 1)
    run_llama_cpp("quantize", "--allow-requantize", path, expanded, "F32", 1)
    model, _ = from_pretrained(path, "cpu")
    weight = model.qpack["blk.0.ffn_down.weight"]
    (theirs,) = (t.data for t in gguf.GGUFReader(expanded).tensors if t.name == weight.name)
    assert (weight.type, weight.path) == ("Q1_0", "raw")
    assert np.array_equal(weight.dequantize(), theirs)
    assert np.array_equal(Blocks("Q1_0", weight.raw_blocks()).values, theirs)
    found = logits_of(model, tiny.ids)[0, -1].numpy()
    assert relative_error(found, tiny.ask_llama_cpp(expanded)) < tiny.tolerance
    assert_decodes(model, *watched(model, 16), PROMPT, 3)
