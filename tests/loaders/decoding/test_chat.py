"""`qpack chat`, and the prompts, stop texts and errors that it shares with `qpack generate`."""

import io
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.decoding.text import prompts
from qpack.loaders.engine import caches
from qpack.loaders.models.tokenizer import rendering
from qpack.loaders.models.tokenizer.file_tokenizer import FileTokenizer
from tests.loaders.decoding.talking import (
    GREEDY,
    LETTERS,
    ON_CPU,
    TEMPLATE,
    piped,
    prompts_of,
    requests_of,
    talker,
)
from tests.support.commands import refusal, run, run_json
from tests.support.language_models import FIXTURE, PROMPT, RECITED, TOKENS, greedy, write_model


def continuation(path, text, count):
    model, tokenizer = from_pretrained(path, "cpu")
    return tokenizer.decode(greedy(model, tokenizer.encode(text, add_special_tokens=False), count))


@pytest.fixture
def prefills(monkeypatch):
    """The length of each."""
    lengths = []
    generate = Runner.generate

    def noting(runner, request):
        tokens = generate(runner, request)
        first = next(tokens)
        lengths.append(len(request.prompt) - request.usage.cached_tokens)
        yield first
        yield from tokens

    monkeypatch.setattr(Runner, "generate", noting)
    return lengths


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_a_chat_computes_each_token_once(tmp_path, prefills, name):
    path = talker(tmp_path, name, metadata={"granite.logit_scale": 1.0} if name != "llama" else {})
    options = ("-p", "a", "--system", "S", "-n", 4, "--draft", "none")
    result = piped("b\n\nc\n", "chat", path, *options, *GREEDY)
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
    first, second = piped("a\nb\n", "chat", path, "-n", 4, *GREEDY).stdout.splitlines()
    assert second == continuation(path, f"u:a;a:{first};u:b;a:?", 4)
    assert prefills[1] == len(f"{first};u:b;a:?")


def test_ctrl_c_within_a_step_ends_the_reply_and_keeps_what_was_said(tmp_path, monkeypatch):
    path, end_step, calls = talker(tmp_path), caches.Sequence.end_step, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return end_step(*args)

    monkeypatch.setattr(caches.Sequence, "end_step", interrupted)
    result = piped("a\nb\n", "chat", path, "-n", 6, *GREEDY)
    first, second = result.stdout.splitlines()
    assert first == continuation(path, "u:a;a:", 3) and "Ctrl-C" in result.stderr
    assert second == continuation(path, f"u:a;a:{first};u:b;a:", 6)


@pytest.mark.parametrize("limit", [[], ["--context", 32]], ids=["the model's", "--context"])
def test_a_full_context_drops_the_oldest_turns(tmp_path, monkeypatch, limit):
    path, asked = (
        talker(tmp_path, max_position_embeddings=64 if limit else 32),
        prompts_of(monkeypatch),
    )
    lines = f"1\n2\n3\n{'4' * 40}\n{'5' * 19}\n"
    result = piped(lines, "chat", path, "--system", "S", "-n", 2, *limit, *GREEDY)
    a, b, *_ = replies = result.stdout.splitlines()
    assert asked == [
        "s:S;u:1;a:",
        f"s:S;u:1;a:{a};u:2;a:",
        f"s:S;u:1;a:{a};u:2;a:{b};u:3;a:",
        f"s:S;u:{'5' * 19};a:",
    ]
    assert replies == [continuation(path, text, 2) for text in list(asked)]
    assert "error: the prompt's 49 tokens leave no room in a context of 32" in result.stderr
    assert "dropped the oldest 3 turns, and kept the system message" in result.stderr


def test_the_last_turn_stays_if_a_reply_has_room(tmp_path, monkeypatch):
    path = talker(tmp_path)
    asked = prompts_of(monkeypatch)
    result = piped("1\n2\n3\n", "chat", path, "-n", 2, "--context", 20, *GREEDY)
    assert asked[-1] == f"u:2;a:{result.stdout.splitlines()[1]};u:3;a:"
    assert result.stderr.count("dropped the oldest 1 turn)") == 1


def test_a_full_context_is_prefilled_only_now_and_then(tmp_path, prefills):
    path = talker(tmp_path, max_position_embeddings=200)
    lines = "".join(f"{number}\n" for number in range(100, 150))
    result = piped(lines, "chat", path, "--system", "S", "-n", 2, *GREEDY)
    long = [length for length in prefills if length > len("s:S;u:100;a:")]
    assert len(long) == result.stderr.count("the context is full") <= 5
    assert 0 < max(long) <= 110


def test_a_reply_that_fills_the_context_does_not_end_the_chat(tmp_path):
    result = piped("a\nb\n", "chat", talker(tmp_path, max_position_embeddings=12), *GREEDY)
    assert list(map(len, result.stdout.splitlines())) == [12 - len("u:a;a:")] * 2
    assert result.stderr.count("(cut short: context length)") == 2


def test_a_bad_line_is_skipped_and_leaves_no_trace(tmp_path, monkeypatch):
    picky = "{{ raise_exception('no x') if messages[-1].content == 'x' else '' }}"
    path, asked = talker(tmp_path, template=picky + TEMPLATE), prompts_of(monkeypatch)
    result = piped(b"a\n\xff\nx\n/b/ye\n", "chat", path, "-n", 1, *GREEDY)
    assert asked == ["u:a;a:", f"u:a;a:{result.stdout[0]};u:/b/ye;a:"]
    assert [line for line in result.stderr.splitlines() if line.startswith("error")] == [
        "error: the prompt is not UTF-8",
        "error: the chat template failed: no x",
    ]


def test_an_empty_reply_is_left_out_for_a_template_that_refuses_it(tmp_path, monkeypatch):
    strict = "{% for m in messages if not m.content %}{{ raise_exception('empty') }}{% endfor %}"
    asked, stops = prompts_of(monkeypatch), [f"--stop={TOKENS[token]}" for token in LETTERS]
    for template in (TEMPLATE, strict + TEMPLATE):
        piped("1\n2\n", "chat", talker(tmp_path, template=template), *stops, *GREEDY)
    assert asked[1::2] == ["u:1;a:;u:2;a:", "u:1ĊĊ2;a:"]


@pytest.mark.parametrize("name", ["enable_thinking", "thinking"])
def test_think_sets_the_templates_switch(tmp_path, monkeypatch, name):
    path, asked = talker(tmp_path, template=f"[{{{{ {name} }}}}]"), prompts_of(monkeypatch)
    for command in (["chat"], ["chat", "--think"], ["generate", "--no-think"]):
        assert "warning" not in run(*command, path, "-p", "a", "-n", 1, *GREEDY).stderr
    assert asked == ["[]", "[True]", "[False]"]


def test_tools_and_template_arguments_reach_the_template(tmp_path, monkeypatch):
    template = "{{ mood }}{{ tools[0].function.name if tools }};" + TEMPLATE
    llm = qpack.LLM(talker(tmp_path, template=template, max_position_embeddings=4096), "cpu")
    asked = prompts_of(monkeypatch)
    tools = [{"type": "function", "function": {"name": "dive"}}]
    chat = [{"role": "user", "content": "1"}]
    llm.generate(chat, 1, chat_template_kwargs={"mood": "calm"})
    llm.generate(chat, 1, tools=tools)
    assert asked[0] == "calm;u:1;a:" and "dive" in asked[1]


def test_the_accepted_share_of_drafts_is_reported(tmp_path, monkeypatch):
    def with_drafts(request):
        request.usage.drafted_tokens = 8
        request.usage.accepted_tokens = 6

    requests_of(monkeypatch, with_drafts)
    words = (talker(tmp_path), "-p", "a", "-n", 1, *GREEDY)
    found = run_json("generate", *words)
    assert (found["drafted_tokens"], found["accepted_tokens"]) == (8, 6)
    assert "draft   75% of 8 drafted tokens accepted" in run("generate", *words).stderr
    assert "draft   75% of 16 drafted tokens accepted" in piped("b\n", "chat", *words).stderr


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_draft_model_is_taken_or_refused_by_name(tmp_path, command):
    path = talker(tmp_path)
    words = (command, path, "-p", "a", "-n", 20, *GREEDY, "--draft")
    assert run(*words, path).stdout == run(*words, "none").stdout
    assert f"{FIXTURE} cannot be the draft" in refusal(*words, FIXTURE)


def test_think_warns_of_a_template_without_a_switch(tmp_path):
    result = run("chat", talker(tmp_path), "--no-think", "-p", "a", "-n", 1, *GREEDY)
    assert "warning: --no-think changes nothing" in result.stderr


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_template_file_from_windows_is_the_same_template(tmp_path, monkeypatch, command):
    path = talker(tmp_path, template=None, metadata={"tokenizer.ggml.add_bos_token": True})
    asked, template = (
        prompts_of(monkeypatch),
        "{% for m in messages %}\n{{ m.content }}\n{% endfor %}:",
    )
    arguments = (
        command,
        path,
        "-p",
        "a",
        "-n",
        1,
        *GREEDY,
        "--chat-template",
        file := tmp_path / "t",
    )
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        file.write_text(template, encoding, newline=newline)
        run(*arguments)
    assert asked == ["<s>aĊ:"] * 2
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        file.write_text(f"{template}é" if encoding == "cp1252" else template, encoding)
        assert f"{file} is not UTF-8" in refusal(*arguments)
    file.write_text("chatml")
    assert "no Jinja tags" in refusal(*arguments)
    file.unlink()
    assert f"cannot read {file}" in refusal(*arguments)


def test_a_chat_needs_a_template_before_anyone_types(tmp_path):
    assert "--chat-template FILE" in refusal("chat", write_model(tmp_path).path, *GREEDY)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_generate_reads_standard_input(ending):
    assert piped(PROMPT + ending, "generate", FIXTURE, *GREEDY).stdout == f"{PROMPT}{RECITED}\n"


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_input_that_is_not_utf8_is_refused(command):
    assert "not UTF-8" in piped(b"\xff\n", command, FIXTURE, *GREEDY, status=2).stderr


def test_a_system_message_makes_the_prompt_a_chat(tmp_path):
    result = piped("hi", "generate", talker(tmp_path), "--system", "S", "-n", 1, "--json", *GREEDY)
    tokens = json.loads(result.stdout)["prompt_tokens"]
    assert "".join(TOKENS[token] for token in tokens) == "s:S;u:hi;a:"


def test_a_stop_text_ends_the_text_before_it():
    arguments = ("generate", FIXTURE, "-p", PROMPT, "--stop", "time", "--stop", "ne of th", *GREEDY)
    assert run(*arguments).stdout == f"{PROMPT}, and no\n"
    found = run_json(*arguments)
    assert (found["text"], found["stopped_by"]) == (", and no", "stop text")
    assert "--stop" in run(*arguments, "--stop", "", status=2).stderr


def with_nan(*shape):
    values = np.ones(shape, np.float32)
    values[5] = np.nan
    return values


@pytest.mark.parametrize("options", [[], ["--top-p", 0.9]], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "tensors, activations, cause",
    [
        ({"blk.0.ffn_norm.weight": with_nan(128)}, "exact", "'blk.0.ffn_norm.weight' holds NaN"),
        ({"blk.0.ffn_norm.weight": with_nan(128)}, "int8", "'blk.0.ffn_norm.weight' holds NaN"),
        ({"output.weight": with_nan(len(TOKENS), 128)}, "exact", "may be damaged"),
    ],
)
def test_logits_that_are_not_finite_are_an_error(tmp_path, tensors, activations, cause, options):
    path = write_model(
        tmp_path, tensors=tensors, metadata={"tokenizer.chat_template": TEMPLATE}
    ).path
    arguments = (path, "-p", "a", "-n", 2, *options, *ON_CPU, "--activations")
    for command in ("generate", "chat"):
        message = refusal(command, *arguments, activations)
        assert "not finite" in message and cause in message


@pytest.mark.parametrize(
    "tensors, cause",
    [
        ({"output_norm.weight": with_nan(128)}, "'output_norm.weight' holds NaN"),
        ({"blk.0.ffn_norm.weight": np.full(128, 1e3, np.float32)}, "--dtype bfloat16"),
    ],
)
def test_a_gpus_logits_are_watched_too(gpu, tmp_path, tensors, cause):
    path = write_model(tmp_path, tensors=tensors, num_hidden_layers=1).path
    message = refusal("generate", path, "-p", "a")
    assert "not finite" in message and cause in message


@pytest.mark.parametrize("command, advice", [("generate", "lower -n"), ("chat", "lower --context")])
def test_no_memory_for_the_cache_is_an_error(monkeypatch, command, advice):
    monkeypatch.setattr(caches, "_grow", lambda *_: np.zeros(1 << 60, np.uint8))
    message = refusal(command, FIXTURE, "-p", "a", *GREEDY)
    assert "not enough memory for the KV cache" in message and advice in message


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ ([[1] * 1000] * (20000 * messages|length))|sum(start=[])|length }}", "finish"),
        ("{{ messages[0].content * 10 ** 9 }}", "over 256 MiB"),
        ("{{ messages[0].content * 9000000 }}", "9,000,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_runs_away_is_an_error(tmp_path, monkeypatch, template, message):
    monkeypatch.setitem(rendering._LIMITS, "seconds", 0.2 if message == "finish" else 60)
    path = talker(tmp_path, template=template)
    with ThreadPoolExecutor(1) as pool:
        assert message in pool.submit(refusal, "chat", path, "-p", "a", *GREEDY).result()


def test_a_huge_prompt_is_refused_before_it_is_tokenized_whole(tmp_path, monkeypatch):
    path, lengths = talker(tmp_path, max_position_embeddings=1 << 16), []
    encode = FileTokenizer.encode

    def noting(tokenizer, text, *options):
        lengths.append(len(text))
        return encode(tokenizer, text, *options)

    monkeypatch.setattr(FileTokenizer, "encode", noting)
    for command in ("generate", "chat"):
        message = piped("ab " * 3_000_000, command, path, *GREEDY, status=2).stderr
        assert "or more tokens leave no room in a context of 65,536" in message
    assert sum(lengths) < 500_000
    # This one has more characters than the context has tokens, and fits.
    tokenizer = qpack.LLM(path, "cpu").tokenizer
    assert len(prompts.encode_prompt(tokenizer, "a" + " the" * 20_000, 20_002).ids) == 20_001


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_huge_input_is_refused_without_being_held(tmp_path, command):
    path, size = talker(tmp_path), 40_000_000
    huge = io.BytesIO(b"a" * size + b"\nb\n")

    def run_on(stream, status):
        tracemalloc.start()
        try:
            result = piped(stream, command, path, "-n", 2, *GREEDY, status=status)
            return result, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small, usual_peak = run_on(b"b\n", 0)
    result, peak = run_on(huge, 2 if command == "generate" else 0)
    assert "or more tokens leave no room" in result.stderr and peak < usual_peak + size // 4
    assert result.stdout == (small.stdout if command == "chat" else "")


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_input_that_is_read_in_pieces_is_the_same_text(tmp_path, monkeypatch, command):
    monkeypatch.setattr("qpack.cli.text_input.CHARACTERS_AT_ONCE", 2)
    path, asked, text = talker(tmp_path), prompts_of(monkeypatch), "a é€ the"
    piped(f"{text}\r\n".encode("utf-8-sig"), command, path, "-n", 1, *GREEDY)
    run(command, path, "-p", text, "-n", 1, *GREEDY)
    assert len(asked) == 2 and asked[0] == asked[1]
