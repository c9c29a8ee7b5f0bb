"""Tool calls and reasoning through the openai client, with each family's published template."""

from contextlib import contextmanager

import pytest

from tests.loaders.server.both_servers import (
    ask,
    assert_a_call_can_be_required,
    assert_calls_and_answers,
)
from tests.support.vllm_runs import needs_vllm
from .reciting import (
    FAMILIES,
    NAME,
    THOUGHT,
    TOOLS,
    as_bytes,
    published_template,
    write_gpt_oss,
    write_reciter,
)
from .servers import client_of, forked

pytestmark = [*needs_vllm, pytest.mark.xdist_group("servers")]


@contextmanager
def serving(folder, *options):
    options = ("model.gguf", "--kv-cache-memory-bytes", 16 << 20, *options)
    with forked(*options, log=folder / "log") as server:
        yield client_of(server.port, server)


@pytest.mark.parametrize("name", FAMILIES)
def test_with_no_option(tmp_path, name):
    family = FAMILIES[name]
    call_token = write_reciter(tmp_path / "model.gguf", family)
    with serving(tmp_path) as client:
        thought = THOUGHT if family.thinking else ""
        assert_calls_and_answers(client, call_token, thought, family.variables, as_bytes)
        if name == "Qwen3":
            assert_a_call_can_be_required(
                client, tmp_path / "model.gguf", thought, family.variables
            )
    tools, reasoning = family.parsers
    log = (tmp_path / "log").read_text()
    assert f"parsed with --tool-call-parser {tools}\n" in log
    assert (
        f"parsed with --reasoning-parser {reasoning}\n" in log
        if reasoning
        else "no reasoning" in log
    )


def test_gpt_oss(tmp_path):
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    call_token = write_gpt_oss(tmp_path / "model.gguf")
    with serving(tmp_path) as client:
        assert_calls_and_answers(client, call_token, THOUGHT, None, get_encoding().decode)


def test_a_template_from_a_file_and_the_users_own_parsers(tmp_path):
    family = FAMILIES["Qwen3"]
    write_reciter(tmp_path / "model.gguf", family, template="{{ raise_exception('unused') }}")
    (tmp_path / "chat.jinja").write_text(published_template(family.template))
    options = ["--chat-template", "chat.jinja", "--reasoning-parser", "none"]
    with serving(tmp_path, *options, "--tool-call-parser", "granite4") as client:
        reply = ask(client, False, tools=TOOLS)
    assert reply.content.startswith("<think>") and reply.call["function"]["name"] == NAME
    assert "parsed with --tool-call-parser granite4" in (tmp_path / "log").read_text()
