import pytest
import torch
import transformers

import qpack
from qpack.hf import from_pretrained
from tests.support.commands import run, run_json
from tests.support.language_models import (
    load_with_transformers,
    logits_of,
    mean_divergence,
    paths_of,
)
from tests.support.llama_cpp import EXACTLY, run_llama_cpp

pytestmark = pytest.mark.real_model

TEXT = (
    "The harbour froze in the winter of 1887, and for nine weeks the mail came over the ice by "
    "sledge. People who had never met before took turns to clear the track.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


@pytest.fixture(scope="module")
def served(real_gguf):
    with qpack.load(real_gguf, "cpu") as weights:
        name = weights.metadata["general.architecture"]
        has_experts = weights.metadata.get(f"{name}.expert_count")
    if name not in ("llama", "qwen2", "qwen3", "gpt2") or has_experts:
        pytest.skip(f"transformers' own loader is no oracle for this {name}")
    model, tokenizer = from_pretrained(real_gguf, "cpu")
    assert paths_of(model) == {"replayed"}
    return model, tokenizer


def test_parity_with_transformers_own_loader(real_gguf, served):
    model, tokenizer = served
    if "rope_freqs.weight" in model.qpack:
        pytest.skip("transformers' loader ignores rope_freqs")
    ids = torch.tensor([tokenizer.encode(TEXT)])
    expected = logits_of(load_with_transformers(real_gguf), ids)
    assert mean_divergence(expected, logits_of(model, ids)) < 1e-4


def test_the_tokenizer_agrees_with_transformers_own(real_gguf, served):
    theirs = transformers.AutoTokenizer.from_pretrained(real_gguf.parent, gguf_file=real_gguf.name)
    ids = served[1].encode(TEXT, add_special_tokens=False)
    assert served[1].decode(ids) == TEXT
    assert ids == theirs.encode(TEXT, add_special_tokens=False)


def test_the_weights_are_no_bigger_than_the_file_and_a_tenth(real_gguf, served):
    model, _ = served
    assert (
        model.qpack.report.nbytes <= model.get_memory_footprint() <= 1.1 * real_gguf.stat().st_size
    )


def test_the_packed_kernels_write_the_cpu_s_first_three_tokens(gpu, real_gguf, served, tmp_path):
    if not gpu.is_cuda:
        pytest.skip("needs CUDA: see `make test-cuda`")
    artifact, prompt = tmp_path / "model.qpack", "The capital of France is"
    run("convert", real_gguf, "-o", artifact, "--arch", "native")
    cpu, cuda = (
        run_json("generate", artifact, "-p", prompt, "-n", 3, "--device", device)
        for device in ("cpu", "cuda")
    )
    assert len(cpu["tokens"]) == 3 and cuda["tokens"] == cpu["tokens"]
    assert cuda["cuda_graph"] and cuda["paths"] == ["dense", "packed"]
    model, tokenizer = from_pretrained(artifact, "cuda")
    ids = torch.tensor([tokenizer.encode(prompt)])
    # Rounding the activations moves the logits on the CPU too, and sets the scale.
    exact, rounded = served[0], from_pretrained(artifact, "cpu", dtype=model.dtype)[0]
    allowed = 2 * mean_divergence(logits_of(exact, ids), logits_of(rounded, ids))
    assert mean_divergence(logits_of(exact, ids), logits_of(model, ids)) < allowed


def test_a_routed_model_writes_llama_cpp_s_16_greedy_tokens(real_gguf, tmp_path):
    """One pass over llama.cpp's text chooses each of its tokens, so decodes each expert once."""
    model, tokenizer = from_pretrained(real_gguf, "cpu")
    if not model.qpack_architecture.expert_gate:
        pytest.skip("it has no experts")
    assert model.get_memory_footprint() <= 1.1 * real_gguf.stat().st_size
    # On the quantized file, llama.cpp would round the activations too.
    expanded, prompt = tmp_path / "expanded.gguf", "The capital of France is"
    try:
        run_llama_cpp("quantize", "--allow-requantize", real_gguf, expanded, "F32")
        greedy = ["-n", 16, "--temp", 0, "-no-cnv", "--special"]
        text = run_llama_cpp("completion", "-m", expanded, "-p", prompt, *greedy, *EXACTLY)
    finally:
        expanded.unlink(missing_ok=True)
    start = len(tokenizer.encode(prompt))
    ids = tokenizer.encode(text, add_special_tokens=False)[: start + 16]
    chosen = logits_of(model, torch.tensor([ids[:-1]]))[0, start - 1 :].argmax(-1)
    assert len(chosen) == 16 and chosen.tolist() == ids[start:]
