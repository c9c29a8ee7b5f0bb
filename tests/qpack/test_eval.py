"""`qpack eval`."""

import re
import shlex
import shutil
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import qpack
from qpack.cli.output import progress
from qpack.hf import from_pretrained
from qpack.loaders.decoding import perplexity
from tests.support.commands import refusal, run, run_json
from tests.support.docs import examples
from tests.support.hub import local_hub
from tests.support.language_models import FIXTURE, TOKENS, logits_of, write_model
from tests.support.tiny_architectures import tiny_file

ON_CPU = ("--device", "cpu")
TEXT = "The sea, the sky, été 12345.\nThen </s> came:\n\n  the end of the line.\n" * 2


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return path


def written(folder, name, **options):
    (folder / name).mkdir()
    return write_model(folder / name, **options)


def mean_and_error(values):
    values = values.double().flatten()
    return [float(values.mean()), float(values.std() / len(values) ** 0.5)]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_figures_are_those_of_transformers_logits(tmp_path, text, monkeypatch, adds_bos):
    monkeypatch.setattr(perplexity, "_LOGITS_AT_ONCE", 4 * len(TOKENS))
    metadata = {"tokenizer.ggml.add_bos_token": adds_bos}
    models = [
        written(tmp_path, kind, types={"": kind}, metadata=metadata) for kind in ("Q8_0", "Q4_0")
    ]
    qpack.convert(models[1].path, packed := tmp_path / "b.qpack")
    found = run_json("eval", models[0].path, packed, "--text", text, "--context", 21, *ON_CPU)

    ids = from_pretrained(packed, "cpu")[1].encode(TEXT[:-1], split_special_tokens=True)
    windows = torch.tensor(ids[: len(ids) // 21 * 21]).view(-1, 21)
    if adds_bos:
        windows[:, 0] = 0
    a, b = (logits_of(one.reference, windows)[:, 10:-1].double().log_softmax(-1) for one in models)
    assert (found["windows"], found["scored_tokens"]) == (len(windows), 10 * len(windows))
    for figures, predicted, bits in zip(found["models"], (a, b), (8.5, 4.5), strict=True):
        loss, error = mean_and_error(-predicted.gather(-1, windows[:, 11:, None]))
        expected = pytest.approx([np.exp(loss), np.exp(loss) * error], rel=1e-4)
        assert [figures["perplexity"], figures["perplexity_error"]] == expected
        assert figures["bits_per_weight"] == pytest.approx(bits, abs=0.1)
    first, second = found["models"]
    assert (second["file"], second["bytes"]) == (str(packed), packed.stat().st_size)
    for key, values in {
        "kl_divergence": (a.exp() * (a - b)).sum(-1),
        "same_top_token": a.argmax(-1) == b.argmax(-1),
    }.items():
        assert [second[key], second[f"{key}_error"]] == pytest.approx(mean_and_error(values), 1e-3)
        assert first[key] is None and 0 < second[key] < 1


@pytest.mark.parametrize("name", ["gemma2", "granite", "lfm2", "gpt2", "llama"])
def test_a_model_agrees_with_itself_and_its_forward_pass(tmp_path, text, name):
    tensors = {"gpt2": {}, "llama": {"output.scale": np.float32([0.5])}}.get(name)
    path = tiny_file(name) if tensors is None else write_model(tmp_path, name, tensors=tensors).path
    first, second = run_json("eval", path, path, "--text", text, "--context", 16, *ON_CPU)["models"]
    assert (second["kl_divergence"], second["same_top_token"]) == (0, 1)
    model, tokenizer = from_pretrained(path, "cpu")
    ids = tokenizer.encode(TEXT[:-1], split_special_tokens=True)
    windows = torch.tensor(ids[: len(ids) // 16 * 16]).view(-1, 16)
    if ids[0] == tokenizer.bos_token_id:
        windows[:, 0] = ids[0]
    logits = logits_of(model, windows)[:, 8:-1, : len(tokenizer)]
    loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, 9:])
    assert second["perplexity"] == first["perplexity"] == pytest.approx(float(loss.exp()), 1e-3)


def test_a_gpu_gives_the_cpus_figures(gpu, tmp_path, text):
    path = write_model(tmp_path, num_hidden_layers=1).path
    text.write_text("abcdefg")
    arguments = ("eval", path, path, "--text", text, "--context", 6, "--device")
    found, expected = (run_json(*arguments, one)["models"][1] for one in ("cuda", "cpu"))
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=0.02)
    assert gpu.launched and found["kl_divergence"] < 1e-6


def test_the_table_the_progress_and_one_model_at_a_time(text, monkeypatch):
    opened, start = [], qpack.LLM.__enter__

    def noting(loaded):
        for earlier in opened:
            with pytest.raises(qpack.QpackError, match="is closed"):
                earlier["token_embd.weight"].dequantize()
        opened.append(loaded._runner.weights)
        return start(loaded)

    monkeypatch.setattr(qpack.LLM, "__enter__", noting)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    result = run("eval", FIXTURE, FIXTURE, "--text", text, "--context", 40, *ON_CPU)
    header, first, second, _, last = (" ".join(x.split()) for x in result.stdout.splitlines())
    assert header == "model size bits a weight perplexity KL divergence same top token"
    assert first.endswith("- -") and second.endswith("0.000000 ± 0.000000 100.00% ± 0.00%")
    assert len(opened) == 2 and last.startswith("38 tokens scored, in 2 windows of 40.")
    assert result.stderr.count(f"Scoring {FIXTURE}: 1 of 2 windows") == 2


def test_a_text_from_windows_is_the_same_text(text):
    arguments = ("eval", FIXTURE, "--text", text, "--context", 16, *ON_CPU)
    expected = run_json(*arguments)
    text.write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert run_json(*arguments) == expected
    for encoding in ("utf-16", "cp1252"):
        text.write_text(TEXT, encoding)
        assert f"{text} is not UTF-8" in refusal(*arguments)


def test_what_cannot_be_scored_is_refused_by_name(tmp_path, text):
    plain = written(tmp_path, "plain").path
    renamed = {"tokenizer.ggml.tokens": ["<S>", *TOKENS[1:]]}
    other = written(tmp_path, "other", metadata=renamed).path
    nan = {"output_norm.weight": np.full(128, np.nan, np.float32)}
    broken = written(tmp_path, "broken", tensors=nan).path
    for arguments, message in [
        ((plain, FIXTURE), f"{FIXTURE} has another vocabulary"),
        ((plain, other), "token 0 is '<S>', not '<s>'"),
        ((plain, "--context", 65), f"{plain} has a context of 64 tokens"),
        ((FIXTURE,), f"{text} is too short"),
        ((plain, broken), f"{broken}: the model's logits are not finite"),
    ]:
        assert message in refusal("eval", *arguments, "--text", text, *ON_CPU)
    text.write_text("")
    assert "it has 0 tokens" in refusal("eval", plain, "--text", text, *ON_CPU)


@pytest.mark.real_model
def test_the_perplexity_is_llama_cpps(real_gguf, text):
    names = [f"{model}-Q4_K_M" for model in ("smollm2-135m", "gpt2", "granite-1b-moe")]
    if real_gguf.stem not in names or not shutil.which("llama-perplexity"):
        pytest.skip("needs SmolLM2, GPT-2 or Granite, and llama.cpp: run `make test-real`")
    text.write_text(topics["objects"][:2500], "utf-8")
    command = ["llama-perplexity", "-m", real_gguf, "-f", text, "-c", "128", "-b", "128", "-t", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    theirs = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", done.stdout + done.stderr).groups()
    (ours,) = run_json("eval", real_gguf, "--text", text, "--context", 128, *ON_CPU)["models"]
    assert ours["perplexity"] == pytest.approx(float(theirs[0]), rel=0.02)
    assert ours["perplexity_error"] == pytest.approx(float(theirs[1]), rel=0.05)


def test_the_qpack_commands_of_the_shipping_page(beside_a_model, tmp_path, monkeypatch):
    for name in ("model-Q8_0.gguf", "model-Q4_K_M.gguf"):
        shutil.copy("model.gguf", name)
    (tmp_path / "sample.txt").write_text(TEXT * 3, "utf-8")
    lines, shown = "".join(examples("docs/shipping.md", "sh")).splitlines(), ""
    with local_hub(monkeypatch, tmp_path / "home") as hub:
        for program, *words in map(shlex.split, lines):
            if program == "qpack":
                shown += run(*words, *ON_CPU * (words[0] in ("eval", "generate"))).stdout
            elif words[0] == "upload":
                hub.publish("org/repo", {"model.qpack": (tmp_path / "model.qpack").read_bytes()})
            elif words[0] == "download":
                (tmp_path / "deploy").mkdir(exist_ok=True)
                shutil.copy("model.qpack", "deploy")
    assert "KL divergence" in shown and shown.endswith("Once upon a time a\n" * 2)
