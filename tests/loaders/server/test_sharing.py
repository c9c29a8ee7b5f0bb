"""How the built-in server's requests share steps, queue, leave and fail."""

import gc
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import qpack
from qpack.loaders.decoding.request import Request
from qpack.loaders.server import limits
from qpack.loaders.server.choices import Choice, Delta
from tests.support.language_models import FIXTURE, PROMPT, RECITED
from tests.support.tiny_architectures import tiny_file
from .both_servers import copy_with_long_context
from .processes import eventually, serving
from .requests import answer_on, post, send

RECITAL = {"prompt": PROMPT, "temperature": 0, "max_tokens": 40}
ENDLESS = {"prompt": "A", "max_tokens": 4000, "ignore_eos": True}


class Steps:
    """Records the sizes of each step's feeds. A step waits until `allowed` is set."""

    def __init__(self, served):
        self.sizes = []
        self.allowed = threading.Event()
        self._served = served
        self._step = served.llm._runner.engine.step
        served.llm._runner.engine.step = self._run

    def _run(self, feeds, **options):
        self.sizes.append([len(feed.tokens) for feed in feeds])
        assert self.allowed.wait(60)
        return self._step(feeds, **options)

    def call_in_event_loop(self, function):
        self._served.server.servers[0].get_loop().call_soon_threadsafe(function)

    def wait_for(self, choices, jobs):
        """Until the server holds so many choices, of which so many are in the scheduler."""
        readers = self._served.server._readers
        scheduled = self._served.llm._runner._scheduler._jobs
        eventually(lambda: len(readers._inboxes) == choices)
        eventually(lambda: sum(not job.has_ended for job in list(scheduled)) == jobs)


@contextmanager
def watched(path, parallel):
    with serving(path, parallel, draft="none") as served:
        steps = Steps(served)
        try:
            yield served.port, steps
        finally:
            steps.allowed.set()


def text_on(connection):
    return answer_on(connection)[1]["choices"][0]["text"]


def test_requests_share_steps_and_the_rest_queue_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_CHOICES", 2)
    with watched(FIXTURE, parallel=3) as (port, steps):
        connections = [send(port, RECITAL) for _ in range(5)]
        steps.wait_for(choices=5, jobs=3)
        status, refusal = post(port, RECITAL)
        assert status == 429 and "queue" in refusal["error"]["message"]
        steps.allowed.set()
        assert list(map(text_on, connections)) == [RECITED] * 5
        assert max(map(len, steps.sizes)) == 3
        assert text_on(send(port, RECITAL)) == RECITED


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["A", [5] * 8000], ids=["decoding", "prefilling"])
def test_a_client_that_leaves_gets_no_further_step(tmp_path, stream, prompt):
    with watched(copy_with_long_context(tmp_path), parallel=1) as (port, steps):
        running = send(port, ENDLESS | {"prompt": prompt, "stream": stream})
        eventually(lambda: steps.sizes)
        queued = send(port, ENDLESS | {"stream": stream})
        steps.wait_for(choices=2, jobs=1)
        queued.close()
        running.close()
        steps.wait_for(choices=0, jobs=0)
        steps.allowed.set()
        assert post(port, RECITAL | {"max_tokens": 1})[0] == 200
        assert len(steps.sizes) == 2


def test_tokens_that_piled_up_are_not_written_to_a_client_that_has_left(caplog):
    with watched(FIXTURE, parallel=1) as (port, steps):
        connection = send(port, ENDLESS | {"max_tokens": 40, "stream": True})
        response = connection.getresponse()
        steps.wait_for(choices=1, jobs=1)
        has_stalled = threading.Event()

        def stall():
            """The event loop is busy while the client leaves and its reply is generated."""
            response.close()
            connection.close()
            steps.allowed.set()
            eventually(lambda: len(steps.sizes) == 40)
            has_stalled.set()

        steps.call_in_event_loop(stall)
        assert has_stalled.wait(60)
        steps.wait_for(choices=0, jobs=0)
    assert not caplog.records


def test_a_reply_goes_on_beside_scoring_though_its_reader_never_gets_the_lock(tmp_path):
    with qpack.LLM(copy_with_long_context(tmp_path), "cpu", draft="none") as llm:
        runner = llm._runner
        expected = list(runner.generate(Request([5, 6], 12)))
        stream = runner.generate(Request([5, 6], 12))
        first = next(stream)
        (job,) = runner._scheduler._jobs
        generated = [job.generated_tokens for _ in runner.logits_by_step([7] * 320)]
        assert generated == [1, 2, 3, 4, 5]
        assert [first, *stream] == expected


@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 1}], ids=["plain", "scored"])
def test_a_stream_goes_on_beside_a_long_prompt(tmp_path, options):
    with serving(copy_with_long_context(tmp_path), draft="none") as served:
        endless = send(served.port, ENDLESS | {"stream": True})
        with endless.getresponse() as stream:
            stream.readline()
            (job,) = served.llm._runner._scheduler._jobs
            seen = set()
            sizes = []
            engine = served.llm._runner.engine
            run = engine._results

            def noting(feeds, *others):
                sizes.extend(len(feed.tokens) for feed in feeds)
                if any(len(feed.tokens) > 1 for feed in feeds):
                    seen.add(job.generated_tokens)
                return run(feeds, *others)

            engine._results = noting
            assert post(served.port, {"prompt": [5] * 1600, "max_tokens": 1} | options)[0] == 200
        endless.close()
    assert len(seen) > 8 and max(sizes) <= 64


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_does_so_alone(stream):
    with watched(FIXTURE, parallel=2) as (port, steps):
        step = steps._step

        def spoiling(feeds, **options):
            results = step(feeds, **options)
            for feed, result in zip(feeds, results, strict=True):
                if feed.sequence.tokens[:2] == [7, 7] and len(feed.sequence.tokens) > 4:
                    result.logits[:] = np.nan
            return results

        steps._step = spoiling
        failing = send(port, {"prompt": [7, 7], "ignore_eos": True, "stream": stream})
        healthy = send(port, RECITAL)
        steps.wait_for(choices=2, jobs=2)
        steps.allowed.set()
        _, answer = answer_on(failing)
        error = (answer[-1] if stream else answer)["error"]
        assert error["code"] == 500 and "finite" in error["message"]
        assert text_on(healthy) == RECITED


@pytest.mark.parametrize("name", ["llama", "lfm2", "qwen3_5_text"])
def test_a_next_turn_and_a_shared_system_prompt_are_not_prefilled_again(name):
    system = list(range(10, 70))

    def ask(port, prompt):
        asked = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        _, answer = post(port, asked | {"ignore_eos": True})
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return answer["choices"][0]["token_ids"], cached

    with serving(tiny_file(name)) as served:
        first = [*system, *range(70, 90)]
        said, _ = ask(served.port, first)
        prompts = [[*first, *said, 5, 6], [*system, *range(90, 110)], [*system, *range(110, 130)]]
        replies, cached = zip(*(ask(served.port, prompt) for prompt in prompts), strict=True)
    assert cached[0] >= len(first) and cached[2] == len(system)
    with serving(tiny_file(name), keep_cache=False) as served:
        assert [ask(served.port, prompt) for prompt in prompts] == [(ids, 0) for ids in replies]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_scored_prompt_runs_once_and_has_the_models_logprobs(name):
    prompt = list(range(10, 110))
    with watched(tiny_file(name), parallel=1) as (port, steps):
        steps.allowed.set()
        _, answer = post(port, {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0})
    assert steps.sizes == [[1]] and answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    with qpack.LLM(tiny_file(name), "cpu") as llm:
        logprobs = torch.from_numpy(llm.logits(prompt)).log_softmax(-1)
    expected = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
    found = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert found[1:-1] == pytest.approx(expected, abs=1e-5)


def test_requests_that_run_no_step_do_not_pile_up():
    with serving(FIXTURE) as served:
        for options in ({}, {"echo": True, "logprobs": 1}):
            assert post(served.port, RECITAL | options | {"max_tokens": 0})[0] == 200
        assert not served.llm._runner._scheduler._jobs


def test_an_ended_request_leaves_nothing_behind():
    with serving(FIXTURE) as served:
        for options in ({}, {"stream": True}, {"n": 3}, {"echo": True, "logprobs": 1}):
            assert post(served.port, RECITAL | options)[0] == 200
        connection = send(served.port, ENDLESS | {"max_tokens": 200, "n": 50, "stream": True})
        connection.getresponse().close()
        connection.close()

        def is_clean():
            gc.collect()
            return not any(type(found) in (Choice, Delta) for found in gc.get_objects())

        eventually(is_clean)
