"""`qpack serve` with the built-in server, as a user starts it, and its choice of an engine."""

import signal
import socket
import sys
from urllib.error import HTTPError

import openai
import psutil
import pytest

from qpack.cli.serve import command, on_vllm
from qpack.loaders.gpu.runtime.install import Card
from qpack.loaders.vllm import requirements
from tests.loaders.vllm.servers import KEY, client_of, get, wait_until
from tests.support.commands import refusal, run
from tests.support.language_models import FIXTURE, write_model
from .both_servers import ANIMAL_TOOLS, ApiChecks, copy_with_long_context
from .processes import started
from .requests import JSON, answer_on, post, send

WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, vllm=None)"


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    options = ["--context", 2048, "--activations", "exact", "--api-key", "first", KEY]
    with started(copy_with_long_context(folder), *options, log=folder / "log") as process:
        process.client = client_of(process.port, process)
        yield process


class TestOneServer(ApiChecks):
    def test_it_says_which_engine_it_took(self, server):
        assert "engine  built-in\n" in server.log.read_text()

    def test_each_key_is_good(self, server):
        assert server.client.with_options(api_key="first").models.list().data

    def test_even_a_tool_call_imports_no_torch(self, server, chat):
        answer = chat(tools=ANIMAL_TOOLS, tool_choice="required", max_tokens=400)
        assert answer.choices[0].message.tool_calls
        libraries = [mapping.path for mapping in psutil.Process(server.pid).memory_maps()]
        assert any("numpy" in path for path in libraries)
        assert not any("torch" in path for path in libraries)

    def test_ctrl_c_ends_it_during_a_stream(self, server, chat):
        with chat(
            "A", stream=True, n=200, max_tokens=2000, extra_body={"ignore_eos": True}
        ) as stream:
            next(stream)
            server.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert server.wait(60) == 130 and "Traceback" not in server.log.read_text()


# Each step takes a minute, as a large model's can.
SLOW_STEPS = """
import sys, time
from qpack.loaders.engine.engine import Engine
def step(*_, **__):
    print("stepping", flush=True)
    time.sleep(60)
Engine.step = step
"""


def test_the_key_in_the_environment_and_sigterm_during_a_step(tmp_path):
    options = {"prelude": f"{WITHOUT_TORCH}\n{SLOW_STEPS}", "env": {"VLLM_API_KEY": KEY}}
    with started(FIXTURE, log=tmp_path / "log", **options) as process:
        with pytest.raises(HTTPError, match="401"):
            get(process.port, "/v1/models")
        headers = JSON | {"Authorization": f"bearer {KEY}"}
        connection = send(process.port, {"prompt": "A", "stream": True}, headers=headers)
        wait_until(lambda: "stepping" in process.log.read_text(), process)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        _, (event,) = answer_on(connection)
        assert event["error"]["code"] == 503 and process.wait(30) == 0
    _, left = psutil.wait_procs(children, 0.5)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(("size", "cached"), [("0", 0), ("1MiB", 39)])
def test_earlier_conversations_are_kept_only_within_the_cache_memory(tmp_path, size, cached):
    with started(FIXTURE, "--cache-memory", size, log=tmp_path / "log") as process:
        for token in (5, 6, 5):
            _, answer = post(process.port, {"prompt": [token] * 40, "max_tokens": 1})
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


H100 = Card("H100", 90, "580.95")


@pytest.mark.parametrize(
    ("version", "cards", "options", "taken"),
    [
        ("", [H100], [], "built-in, since vLLM is not installed"),
        ("", [], ["--api-key", "a", "b", "--parallel", 2], "built-in"),
        ("0.35.0", [H100], ["--api_key=a"], "vLLM"),
        ("0.35.0", [H100], ["--engine", "builtin"], "built-in"),
        ("0.35.0", [H100], ["--device", "cpu"], "built-in, since this vLLM runs only on a GPU"),
        ("0.35.0", [], [], "built-in, since this vLLM runs only on a GPU"),
        ("0.35.0+cpu", [], [], "vLLM"),
        ("0.36.0", [H100], [], "built-in, since qpack needs vLLM 0.35.0"),
        ("0.35.0", [Card("V100", 70, "580.95")], [], "built-in, since vLLM needs a GPU of sm_75"),
        ("0.35.0", [Card("H100", 90, "570.86")], [], "built-in, since vLLM needs CUDA 13"),
        ("", [], ["--api-key", "a", "--max-model-len", 64], "vLLM"),
        ("", [], ["-tp", 1], "vLLM"),
        ("", [], ["--engine", "vllm"], "vLLM"),
    ],
)
def test_which_engine_is_taken(engines, monkeypatch, version, cards, options, taken):
    monkeypatch.setattr(requirements, "installed_vllm", lambda: version)
    monkeypatch.setattr(requirements, "list_cards", lambda: cards)
    run("serve", FIXTURE, *options)
    (engine,) = engines
    assert engine.startswith(taken)


@pytest.fixture
def engines(monkeypatch):
    taken = []
    monkeypatch.setattr(command, "serve_builtin", lambda _, engine: taken.append(engine))
    monkeypatch.setattr(on_vllm, "serve_on_vllm", lambda _: taken.append("vLLM"))
    monkeypatch.setattr(requirements.metadata, "entry_points", lambda group: [])
    return taken


def test_a_model_that_vllm_lacks_gets_the_built_in_server(engines, monkeypatch, tmp_path):
    monkeypatch.setattr(requirements, "installed_vllm", lambda: "0.35.0+cpu")
    run("serve", write_model(tmp_path, "gpt2").path)
    assert engines[0].startswith("built-in, since its architecture, 'gpt2'")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-model-len=64"], "the built-in server has no option --max-model-len"),
        (["-tp", 2], "has no option --tensor-parallel-size"),
        (["--paralel", 2], "did you mean --parallel?"),
        (["--apikey", "a"], "did you mean --api-key?"),
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key"], "--api-key needs a key"),
        (["--draft", "absent.gguf"], "absent.gguf"),
        (["--lora", "absent.gguf"], "absent.gguf"),
        (["--cache-memory", "much"], "'much'"),
    ],
)
def test_what_the_built_in_server_refuses(options, cause):
    assert cause in refusal("serve", FIXTURE, "--engine", "builtin", "--port", 0, *options)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cause = refusal("serve", FIXTURE, "--engine", "builtin", "--port", port)
    assert cause.endswith(f"cannot listen on port {port} of 127.0.0.1: Address already in use\n")


def test_it_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[server]'" in refusal("serve", FIXTURE, "--engine", "builtin")
