"""`qpack serve` and `vllm serve`, asked by the openai client."""

import os
import shutil
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
import torch
from torch.distributed import TCPStore

import qpack
from qpack.hf import from_pretrained
from tests.loaders.server.both_servers import (
    ApiChecks,
    addresses_of,
    assert_guarded,
    copy_with_long_context,
)
from tests.support.commands import finish, start
from tests.support.language_models import FIXTURE, RECITED
from tests.support.vllm_runs import needs_vllm
from .models import MODELS, write
from .servers import KEY, client_of, forked, free_port, metric, running

# The client has deprecated completions, which vLLM still serves.
pytestmark = [*needs_vllm, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    # vLLM would take --gpu-memory for its own --gpu-memory-utilization, and refuse the size.
    options = ["--device", "cpu", "--api-key", KEY, "--gpu-memory", "1GiB"]
    options += ["--activations", "exact", "--parallel", 32]
    # Where a schema allows blanks, the tiny model writes nothing else.
    options += [
        "--structured-outputs-config",
        '{"backend":"xgrammar","disable_any_whitespace":true}',
    ]
    # Room for 2,048 tokens.
    options += ["--kv-cache-memory-bytes", 4 << 20, "--block-size", 32]
    # click must not take this one's h for a request for help.
    options += ["-cc.cudagraph_mode=NONE"]
    with forked(copy_with_long_context(folder), *options, log=folder / "log") as process:
        process.client = client_of(process.port, process)
        yield process


@pytest.mark.xdist_group("servers")
class TestOneServer(ApiChecks):
    def test_it_says_that_no_tool_parser_fits(self, server):
        assert "Name one with --tool-call-parser" in server.log.read_text()

    def test_it_says_which_engine_it_took(self, server):
        assert "engine  vLLM, on the CPU\n" in server.log.read_text()

    def test_a_client_that_hangs_up_is_dropped(self, server, chat):
        before = metric(server.port, "generation_tokens_total")
        with chat("A", stream=True, max_tokens=200, extra_body={"ignore_eos": True}) as stream:
            next(stream), next(stream)
        assert chat().choices[0].message.content == RECITED
        while metric(server.port, "num_requests_running"):
            time.sleep(0.2)
        assert metric(server.port, "generation_tokens_total") - before < 200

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
    options = ("--engine", "vllm", "--device", device)
    result = finish(start("serve", FIXTURE, *options, env={"VLLM_PLUGINS": plugins}))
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
        "qpack": ["--node-rank", 1, "--headless", "--activations", "exact"],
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
