"""`qpack generate`."""

import itertools
import sys
from subprocess import DEVNULL
from types import SimpleNamespace
from unittest import mock

import pytest

import qpack
from qpack.cli import loading
from qpack.cli.output import replies
from qpack.hf import from_pretrained
from qpack.loaders.decoding import reply
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.engine.engine import Engine
from qpack.loaders.gpu.catalog import TOP_K
from tests.loaders.decoding.talking import ON_CPU
from tests.support.commands import NO_THREADS, finish, refusal, run, run_json, start
from tests.support.language_models import (
    FIXTURE,
    IDS,
    PROMPT,
    RECITED,
    paths_of,
    write_model,
)
from tests.support.tiny_architectures import tiny_file

SOME = IDS[0, :7].tolist()


def on_cpu(path):
    model, tokenizer = from_pretrained(path, "cpu")
    assert paths_of(model) == {"replayed"}
    return model, tokenizer


def test_generate_prints_the_text_and_its_timings():
    result = run("generate", FIXTURE, "-p", PROMPT, "--draft", "none", *ON_CPU)
    assert result.stdout == f"{PROMPT}{RECITED}\n"
    load, prompt, output = result.stderr.splitlines()
    assert load.startswith("load") and load.endswith("s on cpu (float32; dense, replayed)")
    assert prompt.startswith("prompt") and output.endswith("tokens/s (end of text)")


def test_generate_shows_each_piece_before_making_the_next(monkeypatch):
    events, step = [], Engine.logits
    monkeypatch.setattr(replies, "say_piece", lambda text, dim=False: events.append(text))
    monkeypatch.setattr(Engine, "logits", lambda *args: events.append(None) or step(*args))
    run("generate", FIXTURE, "-p", PROMPT, "-n", 2, *ON_CPU)
    assert events == [None, PROMPT, ",", None, " and", "\n"]


def test_generate_reports_in_json(monkeypatch):
    for module in (loading, reply):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(perf_counter=itertools.count().__next__)
        )
    found = run_json("generate", FIXTURE, "-p", PROMPT, "-n", 2, *ON_CPU)
    tokenizer = on_cpu(FIXTURE)[1]
    assert found == {
        "file": str(FIXTURE),
        "device": "cpu",
        "dtype": "float32",
        "prompt_tokens": tokenizer.encode(PROMPT),
        "tokens": tokenizer.encode(", and", add_special_tokens=False),
        "text": ", and",
        "stopped_by": "token limit",
        "load_seconds": 2,
        "prompt_seconds": 1,
        "tokens_per_second": 1,
        "drafted_tokens": 0,
        "accepted_tokens": 0,
        "cuda_graph": False,
        "paths": ["dense", "replayed"],
        "host_bytes": 0,
        "hit_rate": None,
    }


def test_generate_uses_the_gpu_by_default(gpu, tmp_path):
    qpack.convert(FIXTURE, path := tmp_path / "m.qpack", arch=f"sm_{gpu.device.arch}")
    found = run_json("generate", path, "-p", "Rain fell on", "-n", 3)
    assert (found["dtype"], found["paths"]) == ("float16", ["dense", "packed"])
    assert (
        found["text"] == run_json("generate", path, "-p", "Rain fell on", "-n", 3, *ON_CPU)["text"]
    )
    assert found["cuda_graph"] and TOP_K.name in gpu.launched


def test_generate_takes_a_source_a_tokenizer_a_dtype_and_a_chat(tmp_path):
    qpack.convert(FIXTURE, path := tmp_path / "m.qpack", weightless=True)
    tokenizer = on_cpu(FIXTURE)[1]
    tokenizer.chat_template = "{{ bos_token }}My {{ messages[0]['content'] }}"
    tokenizer.save_pretrained(tmp_path / "words")
    options = ["--source", FIXTURE, "--tokenizer", tmp_path / "words", "--dtype", "bfloat16"]
    result = run("generate", path, "-p", PROMPT.removeprefix("My "), "--chat", *options, *ON_CPU)
    assert result.stdout == f"{RECITED}\n" and "(float32; " in result.stderr
    assert "--dtype bfloat16 changes nothing on the CPU, where qpack computes in" in result.stderr


def test_generate_starts_an_empty_prompt_at_bos_and_ends_with_the_context(tmp_path):
    path = write_model(tmp_path, max_position_embeddings=2).path
    found = run_json("generate", path, "-p", "", "-n", 10**12, *ON_CPU)
    assert (found["prompt_tokens"], len(found["tokens"])) == ([0], 1)
    assert (found["stopped_by"], found["tokens_per_second"]) == ("context length", None)


def test_generated_text_cannot_drive_a_terminal(monkeypatch):
    text = "\x1b[2J\r\x9b\x07\tnaïve\n"
    tokens = on_cpu(FIXTURE)[1].encode(text, add_special_tokens=False)
    monkeypatch.setattr(Runner, "generate", lambda *_: iter(tokens))
    arguments = ("generate", FIXTURE, "-p", "\x08", *ON_CPU)
    assert run(*arguments).stdout == "\\x08\\x1b[2J\\r\\x9b\\x07\tnaïve\n\n"
    assert run_json(*arguments)["text"] == text


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({"general.architecture": "mamba"}, ["-p", "a"], "its architecture is 'mamba'"),
        ({}, ["-p", "a" * 64], "64 tokens leave no room in a context of 64"),
        ({}, ["-p", "\udcff"], "the prompt is not UTF-8"),
        ({"tokenizer.ggml.bos_token_id": None}, ["-p", ""], "the prompt has no tokens"),
        ({}, ["-p", "a", "--chat"], "no chat template; give one with --chat-template"),
        ({"tokenizer.chat_template": "{% if"}, ["-p", "a", "--chat"], "chat template failed"),
        ({}, ["-p", "a", "--device", "tpu"], "device is 'tpu'"),
    ],
)
def test_generate_refuses_in_one_line(tmp_path, metadata, options, message):
    path = write_model(tmp_path, metadata=metadata).path
    assert message in refusal("generate", path, *ON_CPU, *options)


def test_generate_reports_a_full_gpu(interpreter):
    interpreter(capacity=4 << 20)
    words = ("generate", FIXTURE, "-p", "a" * 99, "--dtype", "float32", "--gpu-memory", "1GiB")
    assert "lower -n" in refusal(*words)


_ON_THE_STAND_IN = """
import sys
from testing import standin
standin.install(with_torch=False)
sys.modules.update(torch=None, transformers=None)
"""


@pytest.mark.standin
def test_a_gpu_needs_neither_torch_nor_transformers():
    def output(*words):
        result = finish(start(*words, "--device", "cuda", prelude=_ON_THE_STAND_IN, stdin=DEVNULL))
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    generated = output("generate", FIXTURE, "-p", PROMPT, "-n", 3)
    assert generated.startswith(f"{PROMPT}, and") and "as a CUDA graph" in generated
    assert " the" in output("chat", FIXTURE, "-p", "Every morning", "-n", 2)


_LIST_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
"""


@pytest.mark.parametrize(
    "words",
    [
        ("generate", "-p", PROMPT),
        ("chat", "-p", "Every morning"),
        ("eval", FIXTURE, "--text", __file__, "--context", 256),
    ],
    ids=lambda words: words[0],
)
def test_the_cpu_imports_only_what_it_needs(words):
    process = start(words[0], FIXTURE, *words[1:], *ON_CPU, prelude=_LIST_IMPORTS, stdin=DEVNULL)
    result = finish(process)
    modules = set(result.stderr.splitlines()[-1].split())
    assert result.returncode == 0 and "qpack.loaders.engine.engine" in modules
    assert not modules & {"torch", "transformers", "huggingface_hub", "prompt_toolkit"}
    assert "qpack.loaders.gpu.catalog" not in modules
    assert ("rich" in modules) == (words[0] == "eval")


def test_generate_needs_no_thread():
    result = finish(
        start("generate", FIXTURE, "-p", PROMPT, "--threads", 1, *ON_CPU, prelude=NO_THREADS)
    )
    assert result.stdout == f"{PROMPT}{RECITED}\n"


def test_generate_takes_long_ropes_factors_for_the_tokens_that_it_needs():
    path = tiny_file("phi3")

    def room_for_a_reply(count):
        words = ("generate", path, "-p", "Some words", "-n", count, *ON_CPU)
        with mock.patch.object(Runner, "generate", autospec=True) as generate:
            generate.return_value = iter([2])
            prompt = run_json(*words)["prompt_tokens"]
        return generate.call_args.args[0].engine.context - len(prompt)

    assert (room_for_a_reply(3), room_for_a_reply(600)) == (3, 600)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_generate_reports_a_failed_write():
    with open("/dev/full", "w") as full:
        result = finish(start("generate", FIXTURE, "-p", "a", *ON_CPU, stdout=full))
    assert result.returncode == 2
    assert result.stderr == "error: cannot write to standard output: No space left on device\n"
