"""`qpack.LLM`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.decoding import llm as llm_module
from qpack.loaders.decoding import model_file
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.sampling.sampler import Sampler
from qpack.loaders.engine import caches
from testing.products import relative_error
from tests.loaders.decoding.talking import by_transformers, talker
from tests.support.language_models import (
    FIXTURE,
    IDS,
    PROMPT,
    RECITED,
    TOKENS,
    logits_of,
    write_model,
)
from tests.support.llama_cpp import NAMES, RECORDED, Tiny, open_llm
from tests.support.tiny_architectures import tiny_file
from .interrupts import interrupt_everywhere

TEXT = np.random.default_rng(0).integers(97, 123, 400).tolist()
HELLO = [{"role": "user", "content": "b"}]
FORGETFUL = ["gemma2", "lfm2", "qwen3_5_text"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def llm(path):
    with qpack.LLM(path, "cpu", activations="exact") as loaded:
        yield loaded


def assert_greedy(llm, prompt, tokens):
    """Against a fresh run of the whole text."""
    logits = llm.logits(prompt + tokens[:-1])[len(prompt) - 1 :, : len(llm.tokenizer)]
    assert tokens == logits.argmax(-1).tolist()


def prefilled(llm, prompt, count=3):
    """The reply's tokens, and how many of the prompt's had to run."""
    reports = []
    reply = llm.generate(prompt, count, progress=lambda *report: reports.append(report))
    done, totals = zip(*reports, strict=True)
    assert list(done) == sorted(done) and done[0] == 0 and set(totals) == {done[-1]}
    return reply.tokens, done[-1]


def test_it_generates_and_streams_from_text_messages_and_ids(no_gpu):
    with qpack.LLM(FIXTURE) as llm:
        reply = llm.generate(PROMPT)
        assert (reply.text, reply.stopped_by, list(reply)) == (RECITED, "end of text", [])
        ids = llm.tokenize(PROMPT)
        for prompt in (ids, tuple(ids), np.array(ids)):
            assert list(llm.stream(prompt, max_new_tokens=2)) == [",", " and"]
        assert llm.tokenize(PROMPT, add_special_tokens=False) == ids[1:]
        assert llm.generate(PROMPT, stop=" of").text == ", and none"
        assert llm.generate(PROMPT, 0).tokens == []
        answer = llm.generate([{"role": "user", "content": "Every morning"}])
        assert answer.message["content"].startswith(" the baker opens the shop")
        assert llm.report.device == "cpu"
    for call in (lambda: llm.generate(PROMPT), lambda: llm.logits(ids)):
        with pytest.raises(qpack.QpackError, match="is closed"):
            call()


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_the_logits_are_those_of_the_model_that_the_file_was_written_from(tmp_path, name):
    written = write_model(tmp_path, name)
    llm = qpack.LLM(written.path, "cpu", activations="exact")
    ids = IDS[0].tolist()
    found = llm.logits(ids)
    assert found.dtype == np.float32 and found.shape == (len(ids), len(TOKENS))
    assert relative_error(found, logits_of(written.reference)[0].numpy()) < 1e-4
    assert_greedy(llm, ids, llm.generate(ids, 5).tokens)


@pytest.mark.parametrize("name", [*NAMES, *RECORDED])
def test_each_architecture_has_llama_cpps_logits_and_decodes_by_them(name):
    tiny = Tiny(name)
    llm, ids = open_llm(tiny.path()), tiny.ids[0].tolist()
    assert tiny.error(llm.logits(ids)[-1]) < tiny.tolerance
    assert_greedy(llm, ids, llm.generate(ids, 5).tokens)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", *FORGETFUL])
def test_a_call_prefills_only_what_it_does_not_share(name):
    llm = qpack.LLM(tiny_file(name), "cpu")

    def turn(prompt, count=3):
        tokens, ran = prefilled(llm, prompt, count)
        assert_greedy(llm, prompt, tokens)
        return prompt + tokens, ran

    text, ran = turn(TEXT[:20])
    assert ran == 20
    text, ran = turn(text + TEXT[20:38])
    assert ran == 1 + 18
    # The reply is rewritten, which a recurrent state follows from its checkpoint.
    text, ran = turn([*text[:40], 2, 2])
    assert ran == (42 - 25 if name in ("lfm2", "qwen3_5_text") else 2)
    assert turn([2, *text])[1] == 1 + len(text)


def test_a_window_goes_back_to_the_checkpoint_after_a_long_reply(tmp_path):
    keys = {"context_length": 512, "/tokenizer.ggml.eos_token_id": None}
    llm = qpack.LLM(Tiny("gemma2").changed(tmp_path, keys), "cpu")
    assert len(llm.generate(TEXT[:140], 300).tokens) == 300
    tokens, ran = prefilled(llm, prompt := [*TEXT[:138], 2])
    assert ran <= 139 - (140 - 16)
    assert_greedy(llm, prompt, tokens)


def test_without_keep_cache_every_call_prefills_all(path):
    llm = qpack.LLM(path, "cpu", keep_cache=False)
    assert [prefilled(llm, TEXT[:9])[1] for _ in range(2)] == [9, 9]


@pytest.mark.parametrize("name", ["gemma2", "other/qwen3_5_text"])
def test_ctrl_c_at_any_call_leaves_it_right(name):
    """The second prompt rewrites the end of the first, and needs a new page."""
    llm = qpack.LLM(tiny_file(name), "cpu", threads=1, cache_memory=0)
    first = TEXT[:124]
    second = TEXT[:122] + TEXT[200:206]
    expected = llm.generate(second, 4).tokens
    assert_greedy(llm, second, expected)
    for interrupting in interrupt_everywhere("qpack"):
        llm.generate(first, 1)
        with interrupting:
            llm.generate(second, 2)
        assert llm.generate(second, 4).tokens == expected


@pytest.mark.parametrize("name", ["llama", *FORGETFUL])
def test_streams_may_be_read_in_turns(name):
    llm, prompts = qpack.LLM(tiny_file(name), "cpu"), [TEXT[:20], TEXT[:30], TEXT[5:9]]
    expected = [llm.generate(prompt, 8).tokens for prompt in prompts]
    replies = [llm.stream(prompt, 8) for prompt in prompts]
    for _ in range(8):
        for reply in replies:
            next(reply, None)
        llm.logits(TEXT[:3])
    assert [reply.tokens for reply in replies] == expected


@pytest.mark.parametrize("is_shared", [False, True])
def test_threads_may_have_their_own_or_share_one(is_shared):
    def load():
        return qpack.LLM(tiny_file("qwen3_5_text"), "cpu")

    def answer(llm, prompt):
        reply = llm.stream(prompt, 6, temperature=1, seed=1)
        list(reply)
        return reply.tokens, llm.generate(prompt, 6).tokens, llm.logits(prompt).tobytes()

    llm, prompts = load(), [TEXT[start : start + 20] for start in range(8)]
    expected = [answer(llm, prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda prompt: answer(llm if is_shared else load(), prompt), prompts)
    assert list(found) == expected


@pytest.mark.parametrize("penalty", [0.5, 1.3])
def test_the_repetition_penalty_is_transformers(llm, path, penalty):
    loaded = from_pretrained(path, "cpu")
    for text in ("abcdefg", "zz"):
        found = llm.generate(text, 20, repetition_penalty=penalty).text
        assert found == by_transformers(*loaded, text, 20, repetition_penalty=penalty)
    assert found != llm.generate("zz", 20).text


def test_sampling_defaults_to_the_files(llm, tmp_path):
    plain = llm.generate("a", 12).text
    hot = llm.generate("a", 12, temperature=5, top_k=9, seed=1).text
    stated = {"general.sampling.temp": 5.0, "general.sampling.top_k": 9}
    sampling = qpack.LLM(talker(tmp_path, metadata=stated), "cpu", activations="exact")
    assert sampling.generate("a", 12, seed=1).text == hot != plain
    assert sampling.generate("a", 12, do_sample=False).text == plain


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1e39}, {"temperature": 1e-39}, {"top_p": 0}, {"top_k": 10**30}]
    + [{"temperature": 1e-20, "repetition_penalty": penalty} for penalty in (1e-50, 1e50)],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_suppressed_tokens_and_padding_rows_are_never_chosen(tmp_path, options):
    barred = {"tokenizer.ggml.suppress_tokens": list(range(200))}
    llm = qpack.LLM(write_model(tmp_path, vocab_size=4000, metadata=barred).path, "cpu")
    assert llm.logits(TEXT[:8]).argmax(-1).max() >= len(TOKENS)
    tokens = llm.generate(TEXT[:8], 8, **options).tokens
    assert len(tokens) == 8 and set(tokens) <= set(range(200, len(TOKENS)))


def test_a_large_context_costs_no_memory(tmp_path):
    llm = qpack.LLM(talker(tmp_path, max_position_embeddings=1 << 31), "cpu")
    assert llm.context == 1 << 31 and next(llm.stream("a", seed=1, temperature=1))


def test_a_given_tokenizer_and_its_template_are_used(llm, path, tmp_path):
    tokenizer = from_pretrained(path, "cpu")[1]
    tokenizer.chat_template = "x{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    expected = llm.generate("xb", 6).text
    assert llm.generate(HELLO, 6).text != expected
    for given in (tokenizer, tmp_path):
        assert qpack.LLM(path, "cpu", tokenizer=given).generate(HELLO, 6).text == expected
    llm.tokenizer.chat_template = tokenizer.chat_template
    assert llm.generate(HELLO, 6).text == expected


def test_the_tokenizer_opens_while_the_weights_load(path, monkeypatch):
    meeting = threading.Barrier(2, timeout=60)

    def after_meeting(function):
        return lambda *args, **options: (meeting.wait(), function(*args, **options))[1]

    monkeypatch.setattr(model_file, "open_tokenizer", after_meeting(model_file.open_tokenizer))
    monkeypatch.setattr(llm_module, "Runner", after_meeting(llm_module.Runner))
    assert qpack.LLM(path, "cpu").tokenize("he") == [TOKENS.index("he")]


def test_a_load_reports_its_progress(path):
    reports = []
    qpack.LLM(path, "cpu", progress=lambda *report: reports.append(report))
    assert reports[-1][0] == reports[-1][1] > 0


def test_a_text_whose_logits_are_not_finite_spoils_no_later_one(tmp_path):
    table = np.random.default_rng(0).normal(size=(len(TOKENS), 128)).astype(np.float32)
    table[5] = np.nan
    llm = qpack.LLM(write_model(tmp_path, tensors={"token_embd.weight": table}).path, "cpu")
    expected = llm.generate(TEXT[:4], 4).tokens
    for call in (llm.generate, llm.logits):
        with pytest.raises(qpack.QpackError, match="not finite: the file's weights may be damaged"):
            call([*TEXT[:4], 5, *TEXT[:20]])
    assert llm.generate(TEXT[:4], 4).tokens == expected


def test_no_memory_is_an_error_that_it_survives(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(caches, "_grow", lambda *_: np.zeros(1 << 60, np.uint8))
        for call in (llm.generate, llm.logits):
            with pytest.raises(qpack.DeviceError, match="not enough memory for the KV cache"):
                call(TEXT[:4])
    assert_greedy(llm, TEXT[:4], llm.generate(TEXT[:4], 4).tokens)


def test_bad_arguments_are_named(path):
    llm = qpack.LLM(path, "cpu", context=8)
    for call, message in [
        (lambda: llm.stream([]), "list of messages"),
        (lambda: llm.stream(b"ab"), "a list of token ids"),
        (lambda: llm.stream([1, 2.0]), "a list of token ids"),
        (lambda: llm.stream([[1, 2]]), "a list of token ids"),
        (lambda: llm.stream([2] * 8), "no room in a context of 8"),
        (lambda: llm.stream([-1]), "no token -1"),
        (lambda: llm.generate("a", top_p=2), "top_p"),
        (lambda: llm.generate("a", progress=1), "progress"),
        (lambda: llm.tokenize(["a"]), "must be a string"),
        (lambda: llm.tokenize("\udcff"), "not UTF-8"),
        (lambda: llm.logits("a"), "a list of token ids"),
        (lambda: llm.logits([]), "no tokens"),
        (lambda: llm.logits([261]), "no token 261"),
        (lambda: llm.logits([2] * 9), "do not fit a context of 8"),
        (lambda: qpack.LLM(path, "tpu"), "device is 'tpu'"),
        (lambda: qpack.LLM(path, "cpu", parallel=0), "parallel is 0"),
        (lambda: qpack.LLM(path, "cpu", cache_memory="much"), "'much' is not a size"),
        (lambda: qpack.LLM(path, "cpu", context=1), "context is 1"),
        (lambda: qpack.LLM(path, "cpu", dtype="int8"), "dtype is int8"),
        (lambda: qpack.LLM(path, "cpu", tokenizer=1), "not a tokenizer"),
        (lambda: qpack.LLM(path, "cpu", activations="int4"), "activations is 'int4'"),
    ]:
        with pytest.raises(qpack.QpackError, match=message):
            call()
    assert llm.generate("a").stopped_by == "context length" and len(llm.logits([2] * 8)) == 8
    with pytest.warns(qpack.QpackWarning, match="the context is 64"):
        assert qpack.LLM(path, "cpu", context=65).context == 64


def test_a_gpu_gives_the_cpus_logits_and_text(gpu, tmp_path):
    path = talker(tmp_path, num_hidden_layers=1)
    on_gpu, on_cpu = qpack.LLM(path), qpack.LLM(path, "cpu", activations="exact")
    texts = set()
    for options in ({}, {"repetition_penalty": 0.01}):
        texts.add(text := on_gpu.generate("abc", 3, **options).text)
        assert text == on_cpu.generate("abc", 3, **options).text
        assert on_gpu._runner.replays_graph
    assert len(texts) == 2 and gpu.launched
    assert relative_error(on_gpu.logits(TEXT[:3]), on_cpu.logits(TEXT[:3])) < 0.01


def test_a_gpus_greedy_streams_may_be_read_in_turns_and_skip_padding_rows(gpu, tmp_path):
    no_end = {"tokenizer.ggml.eos_token_id": None}
    path = write_model(tmp_path, num_hidden_layers=1, vocab_size=1000, metadata=no_end).path
    on_gpu, on_cpu = qpack.LLM(path, dtype="float32"), qpack.LLM(path, "cpu", activations="exact")
    requests = [
        Request(TEXT[:n], 4, Sampler(suppressed=on_gpu._settings().suppressed)) for n in (3, 5)
    ]
    found = zip(*map(on_gpu._tokens, requests), strict=True)
    expected = [on_cpu.generate(request.prompt, 4).tokens for request in requests]
    assert list(found) == list(zip(*expected, strict=True))
    assert on_gpu.generate(TEXT[:5], 4).tokens == expected[1]
