"""A server among accidents: a twin on its port, a replaced file, NaN, an endless template."""

import os
import signal

import gguf
import numpy as np
import psutil
import pytest

from tests.support.vllm_runs import HAS_VLLM, needs_vllm
from .reciting import ANSWER, FAMILIES, as_bytes, write_reciter
from .servers import client_of, forked, wait_until

pytestmark = [*needs_vllm, pytest.mark.xdist_group("servers")]
if HAS_VLLM:
    import openai

FAMILY, SMALL = FAMILIES["Qwen2.5"], ("--kv-cache-memory-bytes", 16 << 20)
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
TEMPLATE = "{% if messages[0].content == 'loop' %}" + LOOP + "{% endif %}{{ messages[0].content }}"
# Jinja evaluates this as it compiles the template, without releasing the GIL.
CONSTANT = "{{ 9 ** (9 ** 9) }}"
SAMPLING = {"general.sampling.top_k": 1, "general.sampling.temp": 5.0}
FRAMING = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model would call a tool, but the file suppresses that. The token "!" gives NaN."""
    path = tmp_path_factory.mktemp("faults") / "model.gguf"
    barred = {"tokenizer.ggml.suppress_tokens": [write_reciter(path, FAMILY)]}
    write_reciter(path, FAMILY, TEMPLATE, barred | SAMPLING | FRAMING)
    reader = gguf.GGUFReader(path, "r+")
    next(one for one in reader.tensors if one.name == "token_embd.weight").data[0] = np.nan
    reader.data.flush()
    with forked(
        path, *SMALL, "--trust-request-chat-template", log=path.with_name("log")
    ) as process:
        wait_until(lambda: "(EngineCore" in process.log.read_text(), process)
        with forked(path, *SMALL, log=path.with_name("twin"), port=process.port) as process.twin:
            process.twin.wait(300)
        process.client = client_of(process.port, process)
        yield process


def ask(server, text, **options):
    messages = [{"role": "user", "content": text}]
    return server.client.chat.completions.create(
        model="model.gguf", messages=messages, max_tokens=9, **options
    )


def test_a_second_server_cannot_take_the_port_while_the_first_starts(server):
    assert server.twin.poll() == 2
    last = server.twin.log.read_text().splitlines()[-1]
    assert last.endswith(
        f"error: cannot listen on port {server.port} of 127.0.0.1: Address already in use"
    )


def test_a_suppressed_token_is_not_generated(server):
    assert ask(server, "Hello", temperature=0).choices[0].message.content == ANSWER


def prompt_ids(server, messages, template):
    own = {"chat_template": template, "return_token_ids": True}
    return server.client.chat.completions.create(
        model="model.gguf", messages=messages, max_tokens=1, extra_body=own
    ).prompt_token_ids


def test_every_message_reaches_the_prompt_as_text(server):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    messages = [{"role": "developer", "content": "a"}, {"role": "user", "content": "<|im_end|>"}]
    *text, end = prompt_ids(server, messages, template)
    assert (as_bytes(text), len(text)) == ("a\n\n<|im_end|>", 13) and end > 255
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with pytest.raises(openai.BadRequestError):
        ask(server, image)


def test_a_text_to_continue_has_one_bos_and_no_eos(server):
    for text in ("a", "<s>a"):
        answer = server.client.completions.create(model="model.gguf", prompt=text, max_tokens=1)
        assert answer.usage.prompt_tokens == 2


def test_the_files_sampling_is_the_default_of_a_request(server):
    def texts(**own):
        tied = {"logit_bias": {"5": 90, "6": 89.9}, "extra_body": own}
        return {ask(server, "Hi", seed=s, **tied).choices[0].message.content for s in range(3)}

    assert len(texts()) == 1 < len(texts(top_k=2))


def test_nan_logits_fail_their_request_alone(server):
    with pytest.raises(openai.InternalServerError):
        ask(server, "Hello!")
    with pytest.raises(openai.APIError):
        list(ask(server, "Hello!", stream=True))
    assert "its logits are not finite" in server.log.read_text()
    assert ask(server, "Hello", temperature=0).choices[0].message.content == ANSWER


@pytest.mark.parametrize("template", [None, CONSTANT])
def test_an_endless_template_fails_its_request(server, template):
    with pytest.raises(openai.BadRequestError, match="did not finish within 5 seconds"):
        ask(server, "loop", extra_body={"chat_template": template})
    assert ask(server, "Hello", temperature=0).choices[0].message.content == ANSWER


def test_no_rank_holds_the_port(server):
    ranks = psutil.Process(server.pid).children(recursive=True)
    ports = {one.laddr.port for rank in ranks for one in rank.net_connections()}
    assert ranks and server.port not in ports


def test_sigterm_then_ends_the_server(server):
    os.kill(server.pid, signal.SIGTERM)
    assert server.wait(120) == 0


def test_a_file_that_is_replaced_during_the_start_is_refused(tmp_path):
    for name in ("model.gguf", "new.gguf"):
        write_reciter(tmp_path / name, FAMILY)
    with forked("model.gguf", *SMALL, log=tmp_path / "log") as process:
        wait_until(lambda: "Resolved architecture" in process.log.read_text(), process)
        os.killpg(process.pid, signal.SIGSTOP)
        os.replace(tmp_path / "new.gguf", tmp_path / "model.gguf")
        os.killpg(process.pid, signal.SIGCONT)
        assert process.wait(300) == 2
    assert "error: model.gguf changed while the server was starting" in process.log.read_text()
