"""Adapters in llama.cpp's format, against the logits of its `--lora`."""

import re

import gguf
import numpy as np
import pytest

import qpack
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.lora.reading import read_adapter
from testing.adapters import random_factors, write_adapter
from testing.engines import all_logits, logits_in_chunks, open_engine
from testing.products import relative_error
from tests.support.llama_cpp import NAMES, Tiny
from tests.support.matrix import IS_EXHAUSTIVE

ALPHA = {"adapter.lora.alpha": 9.0}
# llama.cpp multiplies these without their adapters, or in GLM aborts, so test_peft.py has them.
SKIPPED_BY_LLAMA_CPP = {
    "deepseek_v3": "attn_(q_a|q_b|kv_a_mqa|k_b|v_b)|^output",
    "glm4_moe": "attn_output|ffn_down(?!_exps)",
    "gemma4_text": "per_layer_model_proj",
}


def logits_of(tiny, lora, **options):
    with qpack.LLM(tiny.path("F32"), "cpu", 256, lora=lora, activations="exact", **options) as llm:
        return llm.logits(tiny.ids[0].tolist())[-1]


def llama_cpp_logits(tiny, lora):
    model = lora.with_name("model.gguf")
    model.symlink_to(tiny.path("F32"))
    return tiny.ask_llama_cpp(model, "--lora", lora)


def engine_with(model, lora, **options):
    return open_engine(model, lora=read_adapter(lora, ModelFile(model).hparams), **options)


def embedding_factors(tiny, rank):
    config = ModelFile(tiny.path()).config
    random = np.random.default_rng(1)
    return {
        "token_embd.weight.lora_a": 0.1
        * random.standard_normal((config.vocabulary, rank), np.float32),
        "token_embd.weight.lora_b": 0.1 * random.standard_normal((config.width, rank), np.float32),
    }


@pytest.mark.parametrize("name", NAMES)
def test_every_matrix_is_adapted_as_in_llama_cpp(name, tmp_path):
    tiny = Tiny(name)
    skipped = re.compile(SKIPPED_BY_LLAMA_CPP.get(name, "^$"))
    factors = random_factors(tiny.path("F32"), 6, lambda tensor: not skipped.search(tensor))
    lora = write_adapter(tmp_path / "lora.gguf", tiny.path(), factors, keys=ALPHA)
    expected = llama_cpp_logits(tiny, lora)
    assert tiny.error(expected, "F32") > 0.1
    assert relative_error(logits_of(tiny, lora), expected) < tiny.tolerance


@pytest.mark.parametrize("keys", [ALPHA, {"adapter.lora.alpha": 0.0}, {}])
def test_the_embedding_and_some_fused_matrices_at_several_ranks(keys, tmp_path):
    tiny = Tiny("llama")
    factors = embedding_factors(tiny, 5)
    factors |= random_factors(tiny.path(), 3, lambda name: "attn_v" in name or "0.ffn_up" in name)
    factors |= random_factors(tiny.path(), 20, lambda name: "attn_q" in name)
    lora = write_adapter(tmp_path / "lora.gguf", tiny.path(), factors, keys=keys)
    assert relative_error(logits_of(tiny, lora), llama_cpp_logits(tiny, lora)) < tiny.tolerance


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_factors_of_any_type_give_the_logits_of_their_values(kind, tmp_path):
    """llama.cpp would round the activations to the type, so it gets the values in F32."""
    tiny = Tiny("llama")
    factors = random_factors(tiny.path(), 32)
    lora = write_adapter(tmp_path / "lora.gguf", tiny.path(), factors, kind)
    stored = gguf.GGUFReader(lora).tensors
    assert {tensor.tensor_type.name for tensor in stored} == {kind}
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    expected = llama_cpp_logits(tiny, write_adapter(tmp_path / "f32.gguf", tiny.path(), values))
    assert relative_error(logits_of(tiny, lora), expected) < tiny.tolerance


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5_moe_text"])
def test_int8_gives_the_same_bits_in_any_batch_and_on_any_threads(name, tmp_path):
    tiny = Tiny(name)
    ids = tiny.ids[0].tolist()
    factors = random_factors(tiny.path(), 6) | embedding_factors(tiny, 4)
    lora = write_adapter(tmp_path / "lora.gguf", tiny.path(), factors)
    with engine_with(tiny.path(), lora, activations="int8", threads=1) as engine:
        whole = all_logits(engine, ids)
    cuts = np.array([1, 2, 4, 9, 40, 41])
    with engine_with(tiny.path(), lora, activations="int8", threads=3) as engine:
        chunked = logits_in_chunks(engine, ids, cuts)
    assert np.array_equal(chunked, whole[[*cuts - 1, -1]])
    with engine_with(tiny.path(), lora) as engine:
        exact = all_logits(engine, ids)
    # Rounding tips a few of the random routers' choices.
    assert np.median(list(map(relative_error, whole, exact))) < 0.08


ON_A_GPU = [("llama", "float16", 70, 1e-2), ("gpt_oss", "float32", 4, 1e-4)]
if IS_EXHAUSTIVE:
    ON_A_GPU += [
        ("other/llama", "bfloat16", 5, 8e-2),
        ("gemma4_moe", "float16", 4, 1e-2),
        ("other/deepseek_v3", "float32", 4, 1e-4),
    ]


@pytest.mark.parametrize(("name", "dtype", "tokens", "tolerance"), ON_A_GPU)
def test_a_gpu_gives_the_cpu_s_logits_from_a_graph(gpu, name, dtype, tokens, tolerance, tmp_path):
    tiny = Tiny(name)
    ids = tiny.ids[0, :tokens].tolist()
    factors = random_factors(tiny.path(), 3) | embedding_factors(tiny, 4)
    lora = write_adapter(tmp_path / "lora.gguf", tiny.path(), factors)
    with engine_with(tiny.path(), lora) as engine:
        expected = logits_in_chunks(engine, ids, [-2, -1])
    with engine_with(tiny.path(), lora, device="cuda", dtype=dtype) as engine:
        logits = logits_in_chunks(engine, ids, [-2, -1])
    assert engine.backend.has_graph
    assert relative_error(logits, expected) < tolerance
