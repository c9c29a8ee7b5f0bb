"""Whole models in NVFP4, with its second scales, and in Q1_0."""

import gguf
import numpy as np
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from testing.models import Blocks
from testing.products import relative_error
from tests.support.files.nvfp4 import IN_NVFP4, LAYERS, in_nvfp4
from tests.support.language_models import greedy, logits_of
from tests.support.llama_cpp import Tiny, open_llm, run_llama_cpp

pytestmark = pytest.mark.torch
PROMPT = [40, 7, 99, 12, 3]


def assert_runs_as(expected, tiny, model, path):
    """In transformers, and in the engine."""
    llm = open_llm(path)
    for logits in (logits_of(model, tiny.ids)[0].numpy(), llm.logits(tiny.ids[0].tolist())):
        assert relative_error(logits[-1], expected) < tiny.tolerance
    assert llm.generate(PROMPT, 3).tokens == greedy(model, PROMPT, 3)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [*IN_NVFP4.values(), ("other/gemma4_text", LAYERS)],
    ids=[*IN_NVFP4, "gemma4 with narrow experts"],
)
def test_second_scales_in_the_model_and_in_decoding(tmp_path, name, pattern):
    tiny = Tiny(name)
    path, expanded = in_nvfp4(tiny, tmp_path, pattern)
    model, _ = from_pretrained(path, "cpu")
    assert_runs_as(tiny.ask_llama_cpp(expanded), tiny, model, path)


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


def test_a_second_scale_that_fits_nothing_is_refused(tmp_path):
    tiny = Tiny("other/llama")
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
    assert_runs_as(tiny.ask_llama_cpp(expanded), tiny, model, path)
