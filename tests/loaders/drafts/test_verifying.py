"""Drafts that fail at each place, against the same request with none."""

import numpy as np
import pytest

import qpack
from qpack.loaders.decoding.drafts.speculator import Speculator
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.sampling.sampler import Sampler
from qpack.loaders.decoding.scheduling.scheduler import Scheduler
from qpack.loaders.engine.engine import Feed
from testing.engines import open_engine
from tests.loaders.decoding.interrupts import interrupt_everywhere
from tests.loaders.engine.texts import text
from tests.support.cpu import worst_error
from tests.support.language_models import TOKENS, write_model
from tests.support.llama_cpp import NAMES, RECORDED, Tiny


class Scripted(Speculator):
    """It drafts `length` tokens of the right text, with a `wrong` one at each place in turn."""

    def __init__(self, texts, length=3, wrong=None):
        super().__init__()
        self._right_texts = texts
        self._length = length
        self._wrong = wrong
        self._texts = {}
        self._turn = 0

    def new_draft(self, text, sequence, is_greedy):
        draft = super().new_draft(text, sequence, is_greedy)
        self._texts[draft] = text
        return draft

    def plan(self, rooms, step_tokens):
        self._turn += 1
        planned = {}
        for index, (draft, room) in enumerate(rooms.items()):
            known = self._texts[draft]
            (right,) = (whole for whole in self._right_texts if whole[: len(known)] == known)
            tokens = right[len(known) :][: min(room, self._length)]
            place = (self._turn + index) % (self._length + 1)
            if place < len(tokens):
                tokens[place] = self._wrong or tokens[place] ^ 1
            if tokens:
                planned[draft] = tokens
        return planned


class Recording(Sampler):
    def __init__(self):
        super().__init__()
        self.is_greedy = False
        self.rows = []

    def choose(self, scores):
        self.rows.append(scores.copy())
        return super().choose(scores)


def run(engine, speculator, prompts, count, **options):
    """The requests, and their whole texts."""
    scheduler = Scheduler(engine, speculator, len(prompts), False, 0)
    requests = [Request(prompt, count, Recording(), **options) for prompt in prompts]
    streams = [scheduler.submit(request) for request in requests]
    return requests, [[*prompt, *stream] for prompt, stream in zip(prompts, streams, strict=True)]


@pytest.mark.parametrize("name", [*NAMES, *RECORDED, "other/lfm2_moe"])
def test_in_int8_the_sampler_sees_the_same_bits_wherever_a_draft_fails(name):
    """The first text crosses the end of a page. Its window is far behind."""
    engine = open_engine(Tiny(name).path(), activations="int8", threads=1)
    prompts = [text(121), text(5, seed=1)]
    plain, texts = run(engine, None, prompts, 13)
    drafted, found = run(engine, Scripted(texts), prompts, 13)
    assert found == texts
    for request, expected in zip(drafted, plain, strict=True):
        assert np.array_equal(request.sampler.rows, expected.sampler.rows)
        assert 0 < request.usage.accepted_tokens < request.usage.drafted_tokens


@pytest.mark.parametrize("name", ["other/lfm2", "other/qwen3_next", "recorded/inkling2_text"])
def test_a_gpu_takes_rejected_tokens_out_of_its_states_and_replays_a_graph(gpu, name):
    path = Tiny(name).path("F32")
    engine = open_engine(path, device="cuda", dtype="float32")
    (plain,), texts = run(open_engine(path), None, [text(2)], 8)
    (drafted,), found = run(engine, Scripted(texts, length=2), [text(2)], 8)
    assert found == texts and engine.backend.has_graph
    assert worst_error(np.array(drafted.sampler.rows), np.array(plain.sampler.rows)) < 1e-4


def test_going_back_takes_no_step_of_the_model():
    engine = open_engine(Tiny("qwen3_5_text").path(), activations="int8")
    ids = text(9)
    drafted = engine.new_sequence()
    plain = engine.new_sequence()
    engine.logits([Feed(drafted, ids[:3]), Feed(plain, ids[:6])])
    engine.logits([Feed(drafted, ids[3:4]).with_draft(ids[4:])])
    engine.weights.close()
    assert engine.rollback.trim(drafted, 6) == 6 and drafted.tokens == ids[:6]
    assert np.array_equal(drafted.memory.states.bytes, plain.memory.states.bytes)


def test_nothing_is_sampled_after_a_stop_token_inside_a_draft():
    engine = open_engine(Tiny("llama").path())
    _, texts = run(engine, None, [text(5)], 12)
    stop = texts[0][9]
    (request,), (found,) = run(engine, Scripted(texts, length=7), [text(5)], 12, stop_tokens=[stop])
    assert found == texts[0][: texts[0].index(stop, 5) + 1]
    assert len(request.sampler.rows) == len(found) - 5


def test_a_rejected_token_whose_embedding_is_nan_spoils_nothing(tmp_path):
    table = np.random.default_rng(0).normal(size=(len(TOKENS), 128)).astype(np.float32)
    table[5] = np.nan
    engine = open_engine(write_model(tmp_path, tensors={"token_embd.weight": table}).path)
    _, texts = run(engine, None, [[100, 101]], 8)
    assert run(engine, Scripted(texts, wrong=5), [[100, 101]], 8)[1] == texts


def test_ctrl_c_during_a_draft_leaves_the_other_request_right():
    engine = open_engine(Tiny("other/qwen3_5_text").path(), threads=1)
    prompts = [text(3), text(3, seed=1)]
    _, texts = run(engine, None, prompts, 5)
    for interrupting in interrupt_everywhere("qpack.loaders.engine.rollback"):
        scheduler = Scheduler(engine, Scripted(texts), 2, False, 0)
        other, own = (scheduler.submit(Request(prompt, 5)) for prompt in prompts)
        with interrupting:
            list(own)
        assert [*prompts[0], *other] == texts[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3, "seed": 1}, {"repetition_penalty": 0.7}, {"stop": "aaaa"}],
    ids=str,
)
def test_a_reply_is_the_same_with_each_kind_of_draft(options):
    path = Tiny("gemma2").path()
    prompt = text(12) * 4
    replies = [
        qpack.LLM(path, "cpu", draft=draft, threads=1).generate(prompt, 40, **options)
        for draft in ("none", "auto", path)
    ]
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens
    assert replies[0].usage.drafted_tokens == 0 < replies[2].usage.accepted_tokens
