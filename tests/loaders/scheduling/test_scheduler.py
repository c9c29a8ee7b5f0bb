"""Requests that share steps and KV caches, each against the same request alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qpack
from qpack.loaders.cpu import free_memory
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.sampling.sampler import Sampler
from tests.loaders.decoding.interrupts import interrupt_everywhere
from tests.loaders.decoding.talking import TEMPLATE, talker
from tests.loaders.engine.texts import text
from tests.support.language_models import TOKENS, write_model
from tests.support.llama_cpp import Tiny
from tests.support.tiny_architectures import tiny_file
from .steps import KINDS, alone, record_steps, runner_of

PLENTY = {"keep_cache": True, "cache_bytes": 1 << 30}


def in_turns(streams):
    return [list(tokens) for tokens in zip(*zip(*streams, strict=True), strict=True)]


def cached_tokens(runner, prompt):
    request = Request(prompt, 2)
    list(runner.generate(request))
    return request.usage.cached_tokens


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_gives_each_prompt_the_reply_that_it_gets_alone(name):
    options = {"temperature": 2, "seed": 3}
    llm = qpack.LLM(tiny_file(name), "cpu", keep_cache=False, parallel=3, threads=1)
    prompts = [text(length, seed=length) for length in (1, 150, 7, 40, 3)]
    prompts += [prompts[1], prompts[1][:135] + text(4)]
    expected = [llm.generate(prompt, 20, **options).tokens for prompt in prompts]
    assert [reply.tokens for reply in llm.generate_batch(prompts, 20, **options)] == expected


def test_a_batch_takes_any_kind_of_prompt_and_refuses_what_is_no_list(tmp_path):
    llm = qpack.LLM(talker(tmp_path), "cpu")
    prompts = ["ab", [{"role": "user", "content": "b"}], [100, 101]]
    stop = llm.generate("ab", 9).text[4]
    expected = [llm.generate(prompt, 9, stop=stop).text for prompt in prompts]
    assert [reply.text for reply in llm.generate_batch(iter(prompts), 9, stop=stop)] == expected
    assert llm.generate_batch([]) == []
    for wrong in ("ab", {"role": "user", "content": "b"}, 3):
        with pytest.raises(qpack.QpackError, match="must be a list of prompts"):
            llm.generate_batch(wrong)


def test_a_reply_has_only_its_own_logprobs_though_its_request_ran_ahead(tmp_path):
    llm = qpack.LLM(talker(tmp_path), "cpu")
    first = llm.stream("a", 9, logprobs=1)
    llm.generate("b", 9)
    next(first)
    assert [entry.token for entry in first.logprobs] == first.tokens and len(first.tokens) == 1


def test_requests_share_steps_up_to_the_limit():
    runner = runner_of("llama", parallel=3)
    steps = record_steps(runner)
    streams = [runner.generate(Request(text(5, seed), 4)) for seed in range(5)]
    for stream in streams:
        list(stream)
    assert steps == [[5] * 3, *[[1] * 3] * 3, [5] * 2, *[[1] * 2] * 3]


def test_a_long_prompt_takes_short_chunks_only_while_another_request_decodes():
    runner = runner_of("llama", parallel=2)
    steps = record_steps(runner)
    first = runner.generate(Request(text(5), 3))
    next(first)
    list(runner.generate(Request(text(700, seed=1), 1)))
    assert steps == [[5], [1, 64], [1, 64], [512], [60]]


@pytest.mark.parametrize("name", KINDS)
def test_a_prefix_of_requests_that_arrive_together_is_computed_once(name):
    runner = runner_of(name, parallel=3)
    prompts = [[*text(140), 300 + seed, *text(4, seed)] for seed in range(5)]
    expected = alone(runner, prompts, 3)
    steps = record_steps(runner)
    requests = [Request(prompt, 3) for prompt in prompts]
    assert [list(stream) for stream in list(map(runner.generate, requests))] == expected
    assert [request.usage.cached_tokens for request in requests] == [0, 140, 140, 140, 140]
    assert sum(map(sum, steps)) == 140 + 5 * (5 + 2)
    assert cached_tokens(runner, prompts[0]) == 0


@pytest.mark.parametrize("name", KINDS)
def test_conversations_that_take_turns_keep_their_own_caches(name):
    runner = runner_of(name, **PLENTY)
    fresh = runner_of(name)
    texts = [[*text(130), 300 + seed, *text(40, seed)] for seed in range(3)]
    for turn in range(3):
        for index, prompt in enumerate(texts):
            request = Request(prompt, 4)
            tokens = list(runner.generate(request))
            assert [tokens] == alone(fresh, [prompt], 4)
            if turn:
                assert request.usage.cached_tokens == len(prompt) - 7
            elif index == 2:
                assert request.usage.cached_tokens == 130
            texts[index] = prompt + tokens + text(6)


@pytest.mark.parametrize("name", KINDS)
def test_a_system_prompt_is_prefilled_only_for_the_first_conversation(tmp_path, name):
    keys = {"/tokenizer.chat_template": TEMPLATE, "context_length": 1024}
    path = Tiny(name).changed(tmp_path, keys)
    llm = qpack.LLM(path, "cpu")
    system = {"role": "system", "content": "Be brief. " * 4}
    llm.generate([system, {"role": "user", "content": "a" * 400}], 2)
    messages = [system, {"role": "user", "content": "b"}]
    reply = llm.generate(messages, 4)
    assert reply.usage.cached_tokens == len(f"s:{system['content']};u:")
    assert reply.tokens == qpack.LLM(path, "cpu").generate(messages, 4).tokens


def test_kept_sequences_stay_within_the_cap_and_a_shared_page_counts_once():
    page_bytes = runner_of("llama").engine.cache_layout.full_page_bytes
    runner = runner_of("llama", keep_cache=True, cache_bytes=2 * page_bytes)
    prompts = [[*text(256), 300 + seed, *text(9, seed)] for seed in range(4)]
    assert [cached_tokens(runner, prompt) for prompt in prompts] == [0, 256, 256, 256]
    assert [cached_tokens(runner, prompts[index]) for index in (1, 0)] == [265, 256]


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_a_stream_that_is_given_up_frees_its_place_at_once(is_closed):
    runner = runner_of("llama")
    steps = record_steps(runner)
    stream = runner.generate(Request(text(5), 100))
    next(stream)
    if is_closed:
        stream.close()
        assert list(stream) == []
    else:
        del stream
    list(runner.generate(Request(text(7, seed=1), 2)))
    assert steps == [[5], [7], [1]]


@pytest.mark.parametrize("parallel", [1, 2])
def test_streams_that_nobody_reads_pause_and_go_on_later(parallel):
    runner = runner_of("qwen3_5_text", parallel=parallel)
    prompts = [text(5, seed) for seed in range(6)]
    expected = alone(runner, prompts, 40)
    streams = [runner.generate(Request(prompt, 40)) for prompt in prompts]
    first = next(streams[0])
    steps = record_steps(runner)
    assert list(streams[5]) == expected[5]
    assert sum(map(len, steps)) <= 40 + 16 * parallel
    assert [first, *streams[0]] == expected[0]
    assert in_turns(streams[1:5]) == expected[1:5]


def test_ctrl_c_in_another_requests_sampler_ends_that_one_with_an_error():
    """Its random numbers may have moved on, so it could not get the text that it would alone."""
    runner = runner_of("llama", parallel=2)
    other = runner.generate(Request(text(3), 4, FailingSampler(KeyboardInterrupt())))
    with pytest.raises(KeyboardInterrupt):
        next(runner.generate(Request(text(4), 4)))
    with pytest.raises(qpack.QpackError, match="was interrupted"):
        next(other)


def test_threads_share_steps():
    runner = runner_of("llama", parallel=4)
    prompts = [text(5, seed) for seed in range(8)]
    expected = alone(runner, prompts, 10)
    steps = record_steps(runner)
    streams = [runner.generate(Request(prompt, 10)) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(list, streams)) == expected
    assert [len(step) for step in steps] == [4] * 20


def test_another_thread_may_close_a_stream_whose_reader_waits():
    runner = runner_of("llama")
    steps = record_steps(runner)

    def close_after_a_chunk(done, _):
        if done:
            closer = threading.Thread(target=stream.close)
            closer.start()
            closer.join()

    stream = runner.generate(Request(text(700), 5, progress=close_after_a_chunk))
    assert list(stream) == [] and steps == [[512]]


class FailingSampler(Sampler):
    def __init__(self, error):
        super().__init__()
        self.is_greedy = False
        self._error = error

    def choose(self, scores):
        raise self._error


def test_a_request_whose_sampler_or_logits_fail_does_so_alone(tmp_path):
    table = np.random.default_rng(0).normal(size=(len(TOKENS), 128)).astype(np.float32)
    table[5] = np.nan
    path = write_model(tmp_path, tensors={"token_embd.weight": table}).path
    runner = runner_of(path, context=64, parallel=3)
    prompt = list(range(100, 110))
    (expected,) = alone(runner, [prompt], 4)
    not_finite = runner.generate(Request([*prompt[:6], 5, *prompt], 4))
    refused = runner.generate(Request(prompt, 4, FailingSampler(ValueError("no token is allowed"))))
    assert list(runner.generate(Request(prompt, 4))) == expected
    with pytest.raises(qpack.QpackError, match="not finite"):
        next(not_finite)
    with pytest.raises(ValueError, match="no token is allowed"):
        next(refused)


def test_a_nan_later_in_a_prompt_spoils_no_request_that_reuses_its_start(tmp_path):
    table = np.random.default_rng(0).normal(size=(len(TOKENS), 128)).astype(np.float32)
    table[5] = np.nan
    settings = {"tensors": {"token_embd.weight": table}, "max_position_embeddings": 1024}
    runner = runner_of(write_model(tmp_path, **settings).path, parallel=3)
    prompt = list(range(100, 110))
    (expected,) = alone(runner, [prompt], 4)
    decoding = runner.generate(Request([7], 9))
    next(decoding)
    spoiled = runner.generate(Request([*prompt, 5, *[7] * 500], 4))
    next(decoding)
    assert list(runner.generate(Request(prompt, 4))) == expected
    with pytest.raises(qpack.QpackError, match="not finite"):
        next(spoiled)


def test_a_request_with_no_memory_for_its_cache_fails_alone(monkeypatch):
    runner = runner_of("llama", parallel=2)
    prompts = [text(5), text(126, seed=1)]
    expected = alone(runner, prompts, 6)
    short, growing = (runner.generate(Request(prompt, 6)) for prompt in prompts)
    first = next(short)
    monkeypatch.setattr(free_memory, "available_memory", lambda: 0)
    assert [first, *short] == expected[0]
    assert [next(growing) for _ in range(3)] == expected[1][:3]
    with pytest.raises(qpack.DeviceError, match="not enough memory for the KV cache"):
        next(growing)


def test_a_prompt_with_no_memory_for_its_activations_fails_alone(monkeypatch):
    runner = runner_of("llama", parallel=2)
    (expected,) = alone(runner, [text(5)], 6)
    step = runner.engine.step

    def small_step(feeds, **options):
        if sum(len(feed.tokens) for feed in feeds) > 20:
            raise MemoryError
        return step(feeds, **options)

    monkeypatch.setattr(runner.engine, "step", small_step)
    short = runner.generate(Request(text(5), 6))
    long = runner.generate(Request(text(100, seed=1), 6))
    assert list(short) == expected
    with pytest.raises(qpack.DeviceError, match="not enough memory"):
        next(long)


def test_closing_the_model_ends_its_streams():
    runner = runner_of("llama")
    stream = runner.generate(Request(text(5), 9))
    next(stream)
    runner.close()
    with pytest.raises(qpack.QpackError, match="is closed"):
        next(stream)


def test_ctrl_c_in_one_stream_leaves_those_that_share_its_steps_right():
    name = "other/lfm2"
    runner = runner_of(name, parallel=2, keep_cache=True)
    prompts = [[*text(18), 300 + seed] for seed in range(2)]
    expected = alone(runner_of(name), prompts, 3)
    for interrupting in interrupt_everywhere("qpack.loaders.decoding.scheduling"):
        alone(runner, [[1]], 1)
        other, own = (runner.generate(Request(prompt, 3)) for prompt in prompts)
        with interrupting:
            list(own)
        assert list(other) == expected[0]
        assert alone(runner, prompts[1:], 3) == expected[1:]


def test_a_gpu_stops_looking_ahead_for_a_second_request_and_loses_no_state(gpu):
    path = Tiny("other/lfm2").path("F32")
    runner = runner_of(path, device="cuda", dtype="float32", parallel=2)
    prompts = [text(3), text(2, seed=1)]
    expected = alone(runner_of(path), prompts, 8)
    steps = record_steps(runner)
    first = runner.generate(Request(prompts[0], 8))
    tokens = [next(first) for _ in range(3)]
    assert list(runner.generate(Request(prompts[1], 2))) == expected[1][:2]
    assert [*tokens, *first] == expected[0]
    # The other steps chose their tokens on the GPU.
    assert steps == [[3], [1, 2], [1, 1]]


def test_a_gpu_drops_kept_sequences_to_make_room(interpreter):
    device = interpreter().device
    path = Tiny("other/llama").path("F32")
    runner = runner_of(path, device="cuda", dtype="float32", **PLENTY)
    alone(runner, [text(3)], 1)
    device.capacity = device.used
    assert alone(runner, [text(3, seed=1)], 1) == alone(runner_of(path), [text(3, seed=1)], 1)
