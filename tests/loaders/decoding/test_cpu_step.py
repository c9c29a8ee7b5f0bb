"""The CPU's own step, against the transformers model that a file was written from."""

import os
from functools import partial

import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.cpu.compiler import KernelError
from qpack.loaders.cpu.engine import CpuEngine
from qpack.loaders.decoding import cpu_step
from qpack.loaders.decoding.cpu_step import CpuStep
from qpack.loaders.decoding.decoder import Decoder
from tests.support.commands import run, run_json
from tests.support.language_models import FIXTURE, IDS, mean_divergence, write_model
from tests.support.tiny_architectures import tiny_file
from .test_architectures import assert_decodes, decoded, plain_logits, watched
from .test_generate import SOME, greedy

LONG = (IDS.flatten().tolist() * 6)[:252]


@pytest.mark.parametrize(
    "name, heads",
    [("llama", (4, 4, 32)), ("qwen2", (4, 2, 32)), ("qwen3", (7, 1, 32)), ("llama", (16, 2, 24))],
)
def test_logits_across_pieces_of_a_prompt_and_pages_of_a_cache_that_grows(
    tmp_path, monkeypatch, name, heads
):
    monkeypatch.setattr(cpu_step, "_PROMPT_TOKENS_AT_ONCE", 100)
    sizes = dict(
        zip(["num_attention_heads", "num_key_value_heads", "head_dim"], heads, strict=True)
    )
    written = write_model(
        tmp_path, name, max_position_embeddings=300, types={"attn_output": "F32"}, **sizes
    )
    decoder, logits = watched(from_pretrained(written.path, "cpu")[0], 300)
    assert isinstance(decoder._step, CpuStep)
    assert_decodes(written.reference, decoder, logits, LONG, 8)
    assert_decodes(written.reference, decoder, logits, SOME, 2)


@pytest.mark.parametrize("name", ["granite", "granitemoe", "mixtral", "qwen2_moe", "qwen3_moe"])
def test_it_runs_granite_and_experts(name):
    model, _ = from_pretrained(tiny_file(name), "cpu")
    decoder, logits = watched(model, 64)
    assert isinstance(decoder._step, CpuStep)
    assert_decodes(model, decoder, logits, LONG[:30], 5)


def test_int8_is_close_and_the_same_on_any_number_of_threads(tmp_path):
    written = write_model(tmp_path, max_position_embeddings=300)
    models = [
        from_pretrained(written.path, "cpu", threads=n, activations="int8")[0] for n in (1, 3)
    ]
    (tokens, first), (_, second) = (decoded(*watched(model, 300), LONG, 8) for model in models)
    assert torch.equal(first, second)
    assert 1e-7 < mean_divergence(plain_logits(written.reference, LONG, tokens), first) < 5e-3


@pytest.mark.parametrize(
    "module", ["", ".input_layernorm", ".self_attn.o_proj", ".mlp", ".mlp.down_proj"]
)
def test_it_skips_no_hook(tmp_path, module):
    model, _ = from_pretrained(write_model(tmp_path).path, "cpu")
    model.get_submodule(f"model.layers.0{module}").register_forward_hook(lambda _, __, y: -y)
    assert_decodes(model, *watched(model, 16), SOME, 3)


def test_attention_without_its_kernel_says_so_and_runs_in_torch(tmp_path, monkeypatch):
    def fail(*_):
        raise KernelError("it failed")

    monkeypatch.setattr(CpuEngine, "attention", fail)
    written = write_model(tmp_path)
    with pytest.warns(qpack.FallbackWarning, match="attention runs in torch.*it failed"):
        decoder = Decoder(from_pretrained(written.path, "cpu")[0], 16)
    assert list(decoder.generate(SOME, 3)) == greedy(written.reference, SOME, 3)


@pytest.mark.parametrize("change, message", [("cut", "changed after"), ("close", "is closed")])
def test_the_next_token_notices_a_file_that_is_cut_or_closed(tmp_path, change, message):
    qpack.convert(write_model(tmp_path).path, path := tmp_path / "m.qpack")
    model, _ = from_pretrained(path, "cpu")
    tokens = Decoder(model, 16).generate(SOME, 3)
    next(tokens)
    os.truncate(path, 100) if change == "cut" else model.qpack.close()
    with pytest.raises(qpack.QpackError, match=message):
        next(tokens)


def test_with_no_option_generate_takes_the_cpu_and_says_so(no_gpu, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    arguments = ("generate", FIXTURE, "-p", "a", "-n", 2)
    assert run_json(*arguments)["device"] == "cpu"
    first = run(*arguments, "--threads", 3, "--activations", "int8").stderr.splitlines()[0]
    assert first.startswith("device  cpu (") and first.endswith("3 threads, int8 activations)")
