"""`qpack serve` and `vllm serve`, asked by the openai client."""

import json
import os
import shlex
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.error import HTTPError

import gguf
import psutil
import pytest
import torch
from torch.distributed import TCPStore

import qpack
from qpack.hf import from_pretrained
from tests.support.commands import finish, start
from tests.support.docs import examples
from tests.support.language_models import FIXTURE, PROMPT, RECITED
from tests.support.vllm_runs import HAS_VLLM, needs_vllm
from .models import MODELS, write
from .servers import KEY, client_of, forked, free_port, get, metric, running

# The client has deprecated completions, which vLLM still serves.
pytestmark = [*needs_vllm, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
if HAS_VLLM:
    import openai

MODEL = "model.gguf"


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    context = gguf.GGUFReader(shutil.copyfile(FIXTURE, folder / MODEL), "r+").fields[
        "llama.context_length"
    ]
    context.parts[-1][0] = 16384
    # vLLM would take --gpu-memory for its own --gpu-memory-utilization, and refuse the size.
    options = ["--device", "cpu", "--api-key", KEY, "--gpu-memory", "1GiB"]
    # Where a schema allows blanks, the tiny model writes nothing else.
    options += [
        "--structured-outputs-config",
        '{"backend":"xgrammar","disable_any_whitespace":true}',
    ]
    # Room for 2,048 tokens.
    options += ["--kv-cache-memory-bytes", 4 << 20, "--block-size", 32]
    # click must not take this one's h for a request for help.
    options += ["-cc.cudagraph_mode=NONE"]
    with forked(folder / MODEL, *options, log=folder / "log") as process:
        process.client = client_of(process.port, process)
        yield process


@pytest.fixture
def chat(server):
    def ask(prompt=PROMPT, **options):
        messages = [{"role": "user", "content": prompt}]
        defaults = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 40}
        return server.client.chat.completions.create(**defaults | options)

    return ask


def addresses_of(process):
    """Those that it and its children listen on."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    sockets = [one for member in family for one in member.net_connections()]
    return {one.laddr.ip for one in sockets if one.status == "LISTEN"}


def assert_guarded(port):
    for path in ("/invocations", "/tokenize", "/metrics"):
        with pytest.raises(HTTPError, match="401"):
            get(port, path)
    with pytest.raises(HTTPError, match="403"):
        get(port, "/health", {"Host": "example.com"})


@pytest.mark.xdist_group("servers")
class TestOneServer:
    def test_the_model_has_the_name_that_it_was_given_and_its_files(self, server, chat):
        names = [model.id for model in server.client.models.list()]
        assert names == [str(server.log.with_name(MODEL)), MODEL]
        with pytest.raises(openai.NotFoundError):
            chat(model="other.gguf")

    def test_the_context_shrinks_to_fit_the_cache(self, server):
        model = server.client.models.list().data[0]
        assert 1024 < model.max_model_len <= 2048

    def test_the_key_is_passed_on(self, server):
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="another").models.list()

    def test_it_is_guarded(self, server):
        assert_guarded(server.port)

    def test_it_listens_on_loopback_alone(self, server):
        assert addresses_of(server) == {"127.0.0.1"}

    def test_it_says_that_no_tool_parser_fits(self, server):
        assert "Name one with --tool-call-parser" in server.log.read_text()

    def test_a_chat_ends_at_the_files_own_ending(self, chat):
        answer = chat()
        assert answer.choices[0].message.content == RECITED
        assert answer.choices[0].finish_reason == "stop"
        assert answer.usage.prompt_tokens == len(from_pretrained(FIXTURE, "cpu")[1].encode(PROMPT))

    def test_streaming(self, chat):
        pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True)]
        assert len(pieces) > 3 and "".join(pieces) == RECITED

    def test_stop(self, chat):
        assert chat(stop=["agree"]).choices[0].message.content == RECITED.partition("agree")[0]

    def test_a_seed_repeats(self, chat):
        sampling = {"temperature": 2, "top_p": 0.999, "max_tokens": 12}
        texts = [chat("?", seed=s, **sampling).choices[0].message.content for s in (1, 1, 2)]
        assert texts[0] == texts[1] != texts[2]

    def test_logprobs(self, chat):
        model, tokenizer = from_pretrained(FIXTURE, "cpu")
        logits = model(torch.tensor([tokenizer.encode("Rain")])).logits[0, -1]
        (first,) = (
            chat("Rain", max_tokens=1, logprobs=True, top_logprobs=5).choices[0].logprobs.content
        )
        found = [one.logprob for one in first.top_logprobs]
        assert found == pytest.approx(logits.log_softmax(-1).topk(5).values.tolist(), abs=1e-3)

    def test_a_json_schema(self, chat):
        schema = {
            "type": "object",
            "properties": {"animal": {"enum": ["fox", "crow"]}},
            "required": ["animal"],
            "additionalProperties": False,
        }
        wanted = {"type": "json_schema", "json_schema": {"name": "animal", "schema": schema}}
        text = chat(response_format=wanted, max_tokens=100).choices[0].message.content
        assert json.loads(text) in ({"animal": "fox"}, {"animal": "crow"})

    def test_completions(self, server):
        options = {"model": MODEL, "prompt": PROMPT, "temperature": 0, "max_tokens": 40}
        assert server.client.completions.create(**options).choices[0].text == RECITED

    def test_sixteen_at_once_equal_the_same_in_turn(self, chat):
        def ask(index):
            sampling = {"temperature": index % 2 * 1.5, "seed": index, "max_tokens": 6}
            return chat((PROMPT + RECITED)[: 3 + 4 * index], **sampling).choices[0].message.content

        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(ask, range(16)))
        assert together == list(map(ask, range(16))) and len(set(together)) > 8

    def test_a_client_that_hangs_up_is_dropped(self, server, chat):
        before = metric(server.port, "generation_tokens_total")
        with chat("A", stream=True, max_tokens=200, extra_body={"ignore_eos": True}) as stream:
            next(stream), next(stream)
        assert chat().choices[0].message.content == RECITED
        while metric(server.port, "num_requests_running"):
            time.sleep(0.2)
        assert metric(server.port, "generation_tokens_total") - before < 200

    def test_a_prompt_that_is_too_long(self, chat):
        with pytest.raises(openai.BadRequestError, match="context length"):
            chat("1, 2 " * 1000)
        assert chat().choices[0].message.content == RECITED

    def test_the_example_in_the_docs(self, server, capsys):
        (code,) = examples("docs/serving.md")[:1]
        exec(code.replace(":8000", f":{server.port}").replace("SECRET", KEY), {})
        assert capsys.readouterr().out.startswith(" time a fox")

    def test_the_curl_request_in_the_docs(self, server):
        (curl,) = (code for code in examples("docs/serving.md", "sh") if code.startswith("curl"))
        _, url, _, _, _, body = shlex.split(curl.replace("\\\n", ""))
        path = url.removeprefix("http://127.0.0.1:8000/v1")
        answer = server.client.post(path, body=json.loads(body), cast_to=object)
        assert answer["choices"][0]["message"]["content"].startswith(" time a fox")

    def test_ctrl_c_ends_it_and_its_children(self, server):
        children = psutil.Process(server.pid).children(recursive=True)
        os.kill(server.pid, signal.SIGINT)
        assert server.wait(120) in (0, 130)
        _, left = psutil.wait_procs(children, 60)
        assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.xdist_group("one rank")
@pytest.mark.parametrize(
    ("plugins", "device", "cause"),
    [
        ("qpack", "auto", "vLLM found no NVIDIA GPU"),
        ("qpack", "cpu", "--device cpu needs a build of vLLM for CPUs"),
        ("qpack_test_cpu", "cuda", "--device cuda needs a vLLM for GPUs"),
    ],
)
def test_a_device_that_this_vllm_lacks(plugins, device, cause):
    if device != "cuda" and shutil.which("nvidia-smi"):
        pytest.skip("vLLM would find this machine's GPU")
    result = finish(start("serve", FIXTURE, "--device", device, env={"VLLM_PLUGINS": plugins}))
    assert result.returncode == 2 and result.stderr.splitlines()[-1].startswith(f"error: {cause}")


@pytest.mark.xdist_group("two ranks")
def test_a_pipeline_over_two_machines(tmp_path):
    """Both are this one. The first runs vLLM's own command, and the second qpack's."""
    artifact, port = tmp_path / "model.qpack", free_port()
    model = from_pretrained(write(tmp_path / "plain.gguf", **MODELS["granitemoe"]), "cpu")[0]
    # The file gets a second ending: the token that follows this prompt.
    prompt = list(b"A fox")
    ending = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
    qpack.convert(write(tmp_path / "model.gguf", **MODELS["granitemoe"], ending=ending), artifact)
    common = [artifact.name, "--pipeline-parallel-size", 2, "--nnodes", 2, "--enforce-eager"]
    # The first node's own store would listen on every address, so both are told to use this one.
    listener = socket.create_server(("127.0.0.1", 0))
    store = TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    env = os.environ | {"TORCHELASTIC_USE_AGENT_STORE": "True", "SPT_NOENV": "1"}
    # qpack must turn vLLM's reports off. DO_NOT_TRACK keeps them off even if it does not.
    env |= {"VLLM_NO_USAGE_STATS": "0", "DO_NOT_TRACK": "1"}
    common += ["--master-addr", "127.0.0.1", "--master-port", store.port]
    common += ["--kv-cache-memory-bytes", 64 << 20]
    nodes = {
        "vllm": ["--node-rank", 0, "--host", "127.0.0.1", "--port", port, "--api-key", KEY],
        "qpack": ["--node-rank", 1, "--headless"],
    }
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(program, *common, *own, log=tmp_path / program, env=env))
            for program, own in nodes.items()
        ]
        complete = client_of(port, *processes).completions.create
        assert_guarded(port)
        ended = complete(model=artifact.name, prompt=prompt, temperature=0).choices[0]
        assert (ended.finish_reason, ended.stop_reason) == ("stop", ending)
        answer = complete(
            model=artifact.name,
            prompt="Rain fell on the harbour",
            temperature=0,
            max_tokens=4,
            logprobs=0,
            echo=True,
            extra_body={"return_tokens_as_token_ids": True, "ignore_eos": True},
        )
        assert set.union(*map(addresses_of, processes)) == {"127.0.0.1"}
        children = psutil.Process(processes[1].pid).children(recursive=True)
        assert {child.environ()["VLLM_NO_USAGE_STATS"] for child in children} == {"1"}
    scores = answer.choices[0].logprobs
    ids = torch.tensor([int(token.removeprefix("token_id:")) for token in scores.tokens])
    logits = model(ids[None, :-1]).logits[0]
    expected = logits.log_softmax(-1).gather(1, ids[1:, None]).flatten()
    assert scores.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    # Each stage has the embedding, to which the head is tied, and one layer's seven matrices.
    assert all(" 8 x Q8_0 " in process.log.read_text() for process in processes)
