"""`qpack chat`, and the prompts, stop texts and errors that it shares with `qpack generate`."""

import json
import os
import pty
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from qpack.cli import main
from qpack.hf import from_pretrained
from qpack.loaders.decoding import cpu_layers, kv_cache, prompts
from qpack.loaders.decoding.cpu_step import CpuStep
from qpack.loaders.decoding.decoder import Decoder
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.decoding.text_stream import UntilStop
from tests.support.commands import finish, refusal, run, run_json, start
from tests.support.language_models import FIXTURE, PROMPT, RECITED, TOKENS, write_model
from .test_generate import ON_CPU, greedy

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
LETTERS = [index for index, token in enumerate(TOKENS) if token in set("abcdefgijklmnopqrsuvwxyz")]


def talker(folder, name="llama", template=TEMPLATE, **settings):
    """It writes only letters, whose text gives the same tokens again, and never ends."""
    head = np.zeros((len(TOKENS), 128), np.float32)
    head[LETTERS] = np.random.default_rng(0).normal(0, 0.1, (len(LETTERS), 128))
    metadata = {"tokenizer.chat_template": template} | settings.pop("metadata", {})
    return write_model(
        folder, name, metadata=metadata, tensors={"output.weight": head}, **settings
    ).path


def piped(text, *args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), text, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def continuation(path, text, count):
    model, tokenizer = from_pretrained(path, "cpu")
    return tokenizer.decode(greedy(model, tokenizer.encode(text, add_special_tokens=False), count))


@pytest.fixture
def prefills(monkeypatch):
    """The length of each."""
    lengths = []
    start = Decoder._start

    def noting(decoder, prompt):
        run = decoder._step.run
        with mock.patch.object(
            decoder._step, "run", lambda ids: lengths.append(len(ids)) or run(ids)
        ):
            start(decoder, prompt)

    monkeypatch.setattr(Decoder, "_start", noting)
    return lengths


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_a_chat_computes_each_token_once(tmp_path, prefills, name):
    path = talker(tmp_path, name, metadata={"granite.logit_scale": 1.0} if name != "llama" else {})
    result = piped("b\n\nc\n", "chat", path, "-p", "a", "--system", "S", "-n", 4, *ON_CPU)
    text, replies = "s:S;", result.stdout.splitlines()
    for message, reply in zip("abc", replies, strict=True):
        text += f"u:{message};a:"
        assert reply == continuation(path, text, 4)
        text += f"{reply};"
    # A reply's last token has not been through the model yet.
    assert prefills == [len("s:S;u:a;a:"), len("x;u:b;a:"), len("x;u:c;a:")]
    assert result.stderr == "(cut short: token limit)\n" * 3


def test_a_template_may_rewrite_the_past(tmp_path, prefills):
    path = talker(tmp_path, template=TEMPLATE.replace("a:{%", "a:?{%"))
    first, second = piped("a\nb\n", "chat", path, "-n", 4, *ON_CPU).stdout.splitlines()
    assert second == continuation(path, f"u:a;a:{first};u:b;a:?", 4)
    assert prefills[1] == len(f"{first};u:b;a:?")


def test_ctrl_c_within_a_step_ends_the_reply_and_keeps_what_was_said(tmp_path, monkeypatch):
    path, mlp, calls = talker(tmp_path), cpu_layers.run, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 5 * 2 * 3 + 4:
            raise KeyboardInterrupt
        return mlp(*args)

    # A step is five calls for each of two layers.
    monkeypatch.setattr(cpu_layers, "run", interrupted)
    result = piped("a\nb\n", "chat", path, "-n", 6, *ON_CPU)
    first, second = result.stdout.splitlines()
    assert first == continuation(path, "u:a;a:", 3) and "Ctrl-C" in result.stderr
    assert second == continuation(path, f"u:a;a:{first};u:b;a:", 6)


def test_at_a_terminal_ctrl_c_ends_a_reply_and_ctrl_d_the_chat(tmp_path):
    path = talker(tmp_path, max_position_embeddings=1 << 20, num_hidden_layers=1)
    ours, theirs = pty.openpty()
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start("chat", path, *ON_CPU, prelude=heeding, stdin=theirs, stdout=theirs)
    os.close(theirs)

    def read_until(is_done):
        seen = b""
        while not is_done(seen):
            seen += os.read(ours, 1)

    try:
        for _ in range(2):
            read_until(lambda seen: seen.endswith(b"> "))
            os.write(ours, b"1\n")
            read_until(lambda seen: len(seen) > 20)
            process.send_signal(signal.SIGINT)
        read_until(lambda seen: seen.endswith(b"> "))
        os.write(ours, b"\x04")
        result = finish(process)
    finally:
        process.kill()
        os.close(ours)
    assert result.returncode == 0 and result.stderr.count("(cut short: Ctrl-C)") == 2


def test_a_chat_that_outgrows_the_context_says_so(tmp_path):
    path = talker(tmp_path, max_position_embeddings=12)
    result = piped("a\nb\n", "chat", path, *ON_CPU, status=2)
    assert len(result.stdout) == 12 - len("u:a;a:") + 1
    assert "context length" in result.stderr and "no room in a context of 12" in result.stderr


def test_a_chat_needs_a_template_before_anyone_types(tmp_path):
    assert "no chat template" in refusal("chat", write_model(tmp_path).path, *ON_CPU)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_generate_reads_standard_input(ending):
    assert piped(PROMPT + ending, "generate", FIXTURE, *ON_CPU).stdout == f"{PROMPT}{RECITED}\n"


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_input_that_is_not_utf8_is_refused(command):
    assert "not UTF-8" in piped(b"\xff\n", command, FIXTURE, *ON_CPU, status=2).stderr


def test_a_system_message_makes_the_prompt_a_chat(tmp_path):
    result = piped("hi", "generate", talker(tmp_path), "--system", "S", "-n", 1, "--json", *ON_CPU)
    tokens = json.loads(result.stdout)["prompt_tokens"]
    assert "".join(TOKENS[token] for token in tokens) == "s:S;u:hi;a:"


def test_a_stop_text_ends_the_text_before_it():
    arguments = ("generate", FIXTURE, "-p", PROMPT, "--stop", "time", "--stop", "ne of th", *ON_CPU)
    assert run(*arguments).stdout == f"{PROMPT}, and no\n"
    found = run_json(*arguments)
    assert (found["text"], found["stopped_by"]) == (", and no", "stop text")
    assert "--stop" in run(*arguments, "--stop", "", status=2).stderr


@pytest.mark.parametrize(
    "pieces, stops, shown, has_stopped",
    [
        (["xa", "a", "ab", "y"], ["aab"], ["x", "a"], True),
        (["xa", "c", "a"], ["ab"], ["x", "ac", "a"], False),
        (["abcd"], ["cd", "bc"], ["a"], True),
        (["ab"], ["ab"], [], True),
    ],
)
def test_only_what_may_start_a_stop_text_waits(pieces, stops, shown, has_stopped):
    text = UntilStop(pieces, stops)
    assert (list(text), text.has_stopped) == (shown, has_stopped)


def with_nan(*shape):
    values = np.ones(shape, np.float32)
    values[5] = np.nan
    return values


@pytest.mark.parametrize("options", [[], ["--top-p", 0.9]], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "tensors, dtype, cause",
    [
        ({"blk.0.ffn_norm.weight": with_nan(128)}, "float16", "'blk.0.ffn_norm.weight' holds NaN"),
        ({"output.weight": with_nan(len(TOKENS), 128)}, "float32", "may be damaged"),
        ({"blk.0.ffn_norm.weight": np.full(128, 1e3, np.float32)}, "float16", "--dtype bfloat16"),
    ],
)
def test_logits_that_are_not_finite_are_an_error(tmp_path, tensors, dtype, cause, options):
    path = write_model(
        tmp_path, tensors=tensors, metadata={"tokenizer.chat_template": TEMPLATE}
    ).path
    arguments = (path, "-p", "a", "-n", 2, *options, *ON_CPU, "--dtype")
    for command in ("generate", "chat"):
        message = refusal(command, *arguments, dtype)
        assert "not finite" in message and cause in message
    if "bfloat16" in cause:
        run("generate", *arguments, "bfloat16")


def test_the_kernels_logits_are_watched_too(gpu, tmp_path):
    tensors = {"output_norm.weight": with_nan(128)}
    path = write_model(tmp_path, tensors=tensors, num_hidden_layers=1).path
    assert "not finite" in refusal("generate", path, "-p", "a")


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_no_memory_for_the_cache_is_an_error(monkeypatch, request, command):
    if command == "chat":
        request.getfixturevalue("torch_steps")
    monkeypatch.setattr(CpuStep, "_empty_cache", lambda _, slots: np.zeros(slots << 50, np.uint8))
    monkeypatch.setattr(kv_cache, "pad", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "not enough memory for the KV cache" in refusal(command, FIXTURE, "-p", "a", *ON_CPU)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_large_limit_costs_no_memory(tmp_path, name):
    model, _ = from_pretrained(write_model(tmp_path, name).path, "cpu")
    model.config.max_position_embeddings = 1 << 50
    decoder = Decoder(model, 1 << 50, Sampling(seed=1))
    assert next(decoder.generate([2], 1 << 50)) == next(
        Decoder(model, 2, Sampling(seed=1)).generate([2], 1)
    )


@pytest.mark.parametrize(
    "template, message",
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "finish",
        ),
        ("{{ 9 ** (9 ** 9) > 1 }}", "finish"),
        ("{{ messages[0].content * 9000000 }}", "9,000,000 characters"),
    ],
)
def test_a_template_that_runs_away_is_an_error(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr(prompts, "_TEMPLATE_SECONDS", 0.2 if message == "finish" else 60)
    path, handler = talker(tmp_path, template=template), signal.getsignal(signal.SIGALRM)
    for command in (["generate", "--chat"], ["chat"]):
        assert message in refusal(*command, path, "-p", "a", *ON_CPU)
    assert signal.getsignal(signal.SIGALRM) == handler
