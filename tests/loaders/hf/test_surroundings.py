"""torch's defaults, other threads and a given tokenizer's folder do not change or break a load."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import qpack
from qpack.hf import Generator, from_pretrained
from tests.support.language_models import FIXTURE, logits_of, write_model
from tests.support.tiny_architectures import tiny_file


def llama_3(folder):
    factors = np.linspace(1.003, 7.9, 16, dtype=np.float32)
    return write_model(folder, num_hidden_layers=1, tensors={"rope_freqs.weight": factors}).path


@pytest.mark.parametrize("name", [None, "phi3", "gpt_oss", "gemma4_text", "qwen3_5_text"])
def test_torchs_default_dtype_changes_nothing(tmp_path, name):
    def results():
        model, tokenizer = from_pretrained(path, "cpu")
        reply = Generator(model, tokenizer, context=32).stream("a b", 4, seed=0, temperature=1)
        return logits_of(model), list(reply), reply.tokens

    path = tiny_file(name) if name else llama_3(tmp_path)
    expected = results()
    torch.set_default_dtype(torch.bfloat16)
    try:
        found = results()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(found[0], expected[0]) and found[1:] == expected[1:]


def test_threads_may_load_in_different_dtypes(tmp_path):
    def logits(dtype):
        model, _ = from_pretrained(path, "cpu", dtype=dtype)
        assert {one.dtype for one in model.parameters()} == {dtype}
        return logits_of(model)

    path, dtypes = llama_3(tmp_path), [torch.float32, torch.bfloat16, torch.float16]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(logits, dtypes * 4))
    assert torch.get_default_dtype() == torch.float32
    assert all(map(torch.equal, found, list(map(logits, dtypes)) * 4))


def test_a_tokenizers_own_code_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "yes")
    settings = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [None, "mine.Mine"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(qpack.QpackError, match="needs its own code"):
        from_pretrained(FIXTURE, "cpu", tokenizer=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("config.json", '{"model_type": "gpt2"}', "no vocabulary"),
        ("config.json", '{"model_type": "qwen2"}', "no vocabulary"),
        ("tokenizer.json", '{"added_tokens": [], "model": {"type": "Other"}}', "cannot load"),
        ("tokenizer.json", "[]", "cannot load"),
    ],
)
def test_a_folder_without_a_usable_tokenizer_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(qpack.QpackError, match=message):
        from_pretrained(FIXTURE, "cpu", tokenizer=tmp_path)
