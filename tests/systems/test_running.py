"""Whole models: from Python, from the command line and behind the server."""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from commands import PIPES, PROGRAM, on_windows, run, run_program

import qpack
from qpack.loaders.cpu import engine
from qpack.loaders.models.tokenizer import rendering
from qpack.system import processor
from qpack.system.native import NativeFlag

pytestmark = pytest.mark.usefixtures("folder")
QUESTION = "Every morning"
ANSWER = " the baker opens the shop"
GREEDY = ("--temperature", "0")


@pytest.fixture
def artifact(folder):
    return qpack.convert("model.gguf").output


def test_logits_agree_with_numpys(artifact, monkeypatch):
    def logits(path, activations):
        with qpack.LLM(path, "cpu", activations=activations, threads=3) as llm:
            return llm.logits(llm.tokenize(QUESTION + ANSWER))

    exact = logits(artifact, "exact")
    rounded = logits("model.gguf", "int8")
    monkeypatch.setattr(engine, "find_compilers", list)
    with pytest.warns(qpack.FallbackWarning, match="NumPy"):
        expected = logits("model.gguf", "exact")
    size = np.linalg.norm(expected)
    assert np.linalg.norm(exact - expected) < 1e-5 * size
    assert np.linalg.norm(rounded - expected) < 3e-2 * size


def test_a_closed_model_frees_its_file(artifact):
    with qpack.LLM(artifact, "cpu") as llm:
        llm.generate(QUESTION, max_new_tokens=2)
        if sys.platform == "win32":
            assert "open in another program" in run("convert", "model.gguf", "--force", status=2)
    run("convert", "model.gguf", "--force")


def test_an_adapter_applies_and_its_temporary_copy_is_removed(artifact, folder, monkeypatch):
    name = "blk.0.ffn_up.weight"
    with qpack.load(artifact, "cpu") as model:
        rows, cols = model[name].shape
    writer = gguf.GGUFWriter("adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    random = np.random.default_rng(0)
    writer.add_tensor(f"{name}.lora_a", random.standard_normal((4, cols), np.float32))
    writer.add_tensor(f"{name}.lora_b", random.standard_normal((rows, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.mkdir("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "temp"))
    with qpack.LLM(artifact, "cpu", lora="adapter.gguf") as llm:
        adapted = llm.logits([1, 2, 3])
    assert os.listdir("temp") == []
    with qpack.LLM(artifact, "cpu") as llm:
        plain = llm.logits([1, 2, 3])
    assert np.linalg.norm(adapted - plain) > 0.1 * np.linalg.norm(plain)


def test_a_chat_keeps_any_letters(artifact):
    lines = f"{QUESTION}\r\nGrüße, 世界 🦊\r\n"
    chat = ("chat", artifact, "--history", "чат.json", "-n", "12", *GREEDY)
    output = run_program(*chat, stdin=lines.encode())
    assert output.startswith(ANSWER.encode()) and b"\r\n" not in output
    saved = json.loads(Path("чат.json").read_bytes())
    assert [message["content"] for message in saved[::2]] == lines.splitlines()


def test_a_prompt_is_taken_as_it_is_typed_after_what_is_piped(artifact):
    typed = "%OS% $OS 世界"
    generate = ("generate", artifact, "-n", "1", "--json", "-p", typed)
    result = json.loads(run_program(*generate, stdin="größer".encode()))
    with qpack.LLM(artifact, "cpu") as llm:
        assert result["prompt_tokens"] == llm.tokenize(f"größer {typed}")


def test_a_pipe_that_stays_silent_is_not_waited_for(artifact):
    generate = [PROGRAM, "generate", artifact, "--chat", "-p", QUESTION, *GREEDY]
    with subprocess.Popen(generate, **PIPES) as process:
        assert process.stdout.read().startswith(ANSWER.encode())
        assert b"nothing came from standard input" in process.stderr.read()


def test_eval(artifact):
    Path("text.txt").write_text(f"{QUESTION}{ANSWER}. " * 20)
    (model,) = json.loads(run("eval", artifact, "--text", "text.txt", "--context", 32, "--json"))[
        "models"
    ]
    assert 1 <= model["perplexity"] < 1000


def test_the_built_in_server(artifact):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(url, **options):
        messages = [{"role": "user", "content": QUESTION}]
        body = json.dumps({"messages": messages, "temperature": 0, **options}).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with opener.open(request, timeout=120) as response:
            return response.read().decode()

    serve = [sys.executable, "-m", "qpack", "serve", artifact, "--port", "0"]
    with subprocess.Popen(serve, **PIPES, encoding="utf-8") as process:
        try:
            told = ""
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/v1", told)):
                line = process.stderr.readline()
                assert line, told
                told += line
            url = f"{found[0]}/chat/completions"
            text = json.loads(ask(url))["choices"][0]["message"]["content"]
            *events, last = re.findall(r"(?m)^data: (.*)", ask(url, stream=True))
        finally:
            process.kill()
    assert "built-in, since vLLM needs Linux or WSL" in told or sys.platform == "linux"
    assert text.startswith(ANSWER)
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    assert ("".join(delta.get("content") or "" for delta in deltas), last) == (text, "[DONE]")


@pytest.mark.skipif(sys.platform == "linux", reason="vLLM runs there")
def test_vllm_needs_linux():
    refusal = run("serve", "model.gguf", "--engine", "vllm", status=2)
    assert "vLLM needs Linux or WSL" in refusal


def test_doctor():
    diagnosis = json.loads(run("doctor", "--json"))
    assert diagnosis["ready"] and all(finding["ok"] for finding in diagnosis["findings"][-2:])


@pytest.mark.parametrize(
    ("template", "seconds", "message"),
    [
        ("{{ ([[1] * 100] * (99999 * messages|length))|sum(start=[])|length }}", 0.3, "not finish"),
        ("{{ (messages[0] * 10 ** 9)|upper|length }}", 60, "over 256 MiB"),
    ],
    ids=["time", "memory"],
)
def test_a_template_is_held_to_its_limits(monkeypatch, template, seconds, message):
    with monkeypatch.context() as patch, pytest.raises(rendering.TemplateError, match=message):
        patch.setitem(rendering._LIMITS, "seconds", seconds)
        rendering.render_template(template, {"messages": ["a"]})
    assert rendering.render_template("{{ messages[0] }}", {"messages": ["世界"]}) == "世界"


@on_windows
def test_a_mapped_model_reserves_no_memory_for_writes(artifact):
    with qpack.load(artifact, "cpu") as model:
        weight = model["blk.0.ffn_up.weight"]
        assert not weight._backend._bytes[weight.name].flags.writeable


@on_windows
def test_a_page_that_cannot_be_read_is_an_error(artifact):
    """Windows raises this exception when a mapped file's disk is unplugged."""
    in_page_error = ctypes.c_uint32(0xC0000006)
    with qpack.load(artifact, "cpu") as model:
        weight = model["blk.0.ffn_up.weight"]
        reading = (ctypes.c_size_t * 3)(0, weight._matrices.bound.matrices[0].bytes, 0)
        ctypes.windll.kernel32.RaiseException(in_page_error, 0, 3, reading)
        with pytest.raises(qpack.DamageError, match="its disk failed"):
            weight.matmul(np.ones(weight.shape[1], np.float32))


@on_windows
def test_the_cpu_is_described_as_others_describe_it(monkeypatch):
    assert processor.performance_cores(processor.allowed_cpus()) <= psutil.cpu_count(logical=False)
    from qpack.system import win32

    cores = [cpus for _, cpus in win32.processor_cores()]
    assert len(cores) == psutil.cpu_count(logical=False)
    assert sum(map(len, cores)) == len(set().union(*cores)) == os.cpu_count()
    # Wine shows Linux's files as a drive.
    if (cpuinfo := Path("Z:/proc/cpuinfo")).exists():
        linux = set(re.search(r"flags\s*:(.*)", cpuinfo.read_text())[1].split())
        present = linux & processor._CPUID_BITS.keys()
        without_avx512 = {name for name in present if not name.startswith("avx512")}
        # Some versions of Wine do not save AVX-512's registers, and say so.
        saves_avx512 = win32.kernel32.GetEnabledXStateFeatures() & 0b11100000 == 0b11100000
        assert processor.cpu_features() == (present if saves_avx512 else without_avx512)
        for saved, expected in {0b11100111: present, 0b111: without_avx512}.items():
            monkeypatch.setattr(win32.kernel32, "GetEnabledXStateFeatures", lambda s=saved: s)
            assert processor.cpu_features.__wrapped__() == expected


@pytest.mark.skipif(sys.platform == "darwin", reason="only CUDA needs it")
def test_the_flag_of_a_cuda_graph_stays_set():
    flag = NativeFlag()
    assert not flag.is_set()
    threading.Timer(0.05, flag.setter, [flag.handle]).start()
    flag.wait()
    flag.wait()
    assert flag.is_set()


@on_windows
def test_the_gpu_backend_imports_and_asks_for_windows_driver():
    from qpack.loaders.gpu import backend, program  # noqa: F401
    from qpack.loaders.gpu.runtime import graphs, libraries  # noqa: F401

    if not Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll").exists():
        with pytest.raises(OSError, match=r"nvcuda\.dll"):
            libraries.driver_library()
        with pytest.raises(qpack.DeviceError, match="no driver for CUDA 13"):
            libraries.require_driver(13)
