"""Batches, chunks and trimming on the CPU, each against a fresh run of one sequence."""

import os
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.cpu import free_memory
from qpack.loaders.engine.engine import Feed
from qpack.loaders.engine.rope import Rope
from qpack.loaders.models.model_config import RopeConfig
from qpack.loaders.operators.batch import PAGE_TOKENS
from testing.engines import all_logits, logits_in_chunks, open_engine
from testing.products import relative_error
from tests.loaders.engine.texts import continue_with, text
from tests.support.cpu import worst_error
from tests.support.language_models import logits_of
from tests.support.llama_cpp import ENGINE_ONLY, Tiny

# Between them: full and sliding attention, sinks, caps, a shared KV cache, per-layer embeddings,
# a query temperature, a latent, a convolution, both orders of a delta net's heads, an indexer,
# n-grams, and looped layers.
KINDS = [
    "other/ministral3",
    "gemma2",
    "gemma4_text",
    "gpt_oss",
    "other/deepseek_v3",
    "other/lfm2",
    "other/qwen3_5_text",
    "other/qwen3_next",
    *ENGINE_ONLY,
]
FORGETFUL = ["gemma4_text", "other/lfm2", "other/qwen3_5_text"]
TOLERANCE = 1e-4


def engine_for(name, **options):
    return open_engine(Tiny(name).path("F32"), context=4096, **options)


@pytest.mark.parametrize("name", KINDS)
def test_a_prompt_in_uneven_chunks(name):
    engine = engine_for(name)
    ids = text(engine.step_tokens + 40)
    cuts = [1, 3, 10, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 200, 2 * PAGE_TOKENS, 389]
    expected = all_logits(engine, ids)[[*(cut - 1 for cut in cuts), -1]]
    assert worst_error(logits_in_chunks(engine, ids, cuts), expected) < TOLERANCE
    assert worst_error(logits_in_chunks(engine, ids, []), expected[-1:]) < TOLERANCE


@pytest.mark.parametrize("name", KINDS)
def test_sequences_that_share_steps(name):
    engine = engine_for(name, threads=3)
    texts = [text(300, seed) for seed in range(3)]
    expected = [all_logits(engine, ids) for ids in texts]
    sequences = [engine.new_sequence() for _ in texts]
    # For each sequence, how many tokens it adds and how many of their logits it wants.
    steps = [
        [(250, 2), (126, 0), (200, 200)],
        [(1, 1), (1, 1), (1, 1)],
        [(9, 0), (3, 3), (0, 0)],
        [(1, 1), (140, 5), (70, 1)],
    ]
    for step in steps:
        feeds = []
        rows = []
        for sequence, ids, logits, (count, wanted) in zip(
            sequences, texts, expected, step, strict=True
        ):
            end = len(sequence.tokens) + count
            feeds.append(Feed(sequence, ids[end - count : end], wanted))
            rows.append(logits[end - wanted : end])
        assert worst_error(engine.logits(feeds), np.concatenate(rows)) < TOLERANCE


@pytest.mark.parametrize("name", KINDS)
def test_a_trimmed_sequence_goes_on_as_a_fresh_one(name):
    engine = engine_for(name)
    sequence = engine.new_sequence()
    ids = text(450)
    engine.logits([Feed(sequence, ids[:130])])
    sequence.checkpoint()
    for length in (450, 447, 3 * PAGE_TOKENS, 260, 130, 129, 5):
        for end in range(len(sequence.tokens) + 50, len(ids) + 50, 50):
            engine.logits([Feed(sequence, ids[len(sequence.tokens) : end], 0)])
        ids = ids[:length] + text(4, seed=length)
        logits, kept = continue_with(engine, sequence, ids)
        assert worst_error(logits, all_logits(engine, ids)[-1:]) < TOLERANCE
        if not sequence.needs_checkpoint or length == 450:
            assert kept == length
        elif length >= 130:
            assert kept >= 130


@pytest.mark.parametrize("name", ["other/llama", *FORGETFUL])
def test_ctrl_c_at_any_call_leaves_caches_that_a_trim_makes_right(name):
    engine = engine_for(name)
    first = text(PAGE_TOKENS - 2)
    second = first[:100] + text(40, seed=1)
    expected = all_logits(engine, second)[-1:]
    places = set()

    def interrupt(frame, event, _):
        module = frame.f_globals["__name__"]
        place = (module, frame.f_lineno, event)
        is_stateful = module.endswith((".caches", ".engine.engine", ".batch", ".driver"))
        if is_stateful and event in ("call", "return", "c_return") and place not in places:
            places.add(place)
            raise KeyboardInterrupt

    tried = -1
    while len(places) > tried:
        tried = len(places)
        sequence = engine.new_sequence()
        engine.logits([Feed(sequence, first[:90], 0)])
        sequence.checkpoint()
        engine.logits([Feed(sequence, first[90:], 0)])
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            continue_with(engine, sequence, second[:110])
            sequence.checkpoint()
            continue_with(engine, sequence, second)
        sys.setprofile(None)
        assert worst_error(continue_with(engine, sequence, second)[0], expected) < TOLERANCE
    assert tried > 40


def test_a_sliding_layer_keeps_only_its_window():
    engine = engine_for("gemma4_text")
    sequence = engine.new_sequence()
    for _ in range(20):
        engine.logits([Feed(sequence, text(100), 0)])
    assert len(sequence.memory.full.pages) == 16
    assert len(sequence.memory.sliding.pages) <= 3


def test_a_cache_that_has_no_room_to_grow_is_refused_and_stays_right(monkeypatch):
    engine = engine_for("other/qwen3_5_text")
    sequence = engine.new_sequence()
    ids = text(PAGE_TOKENS + 1)
    engine.logits([Feed(sequence, ids[:-1])])
    with monkeypatch.context() as patch, pytest.raises(qpack.DeviceError, match="KV cache"):
        patch.setattr(free_memory, "available_memory", lambda: 0)
        engine.logits([Feed(sequence, ids[-1:])])
    found = engine.logits([Feed(sequence, ids[-1:])])
    assert worst_error(found, all_logits(engine, ids)[-1:]) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_next"])
def test_int8_is_as_close_as_in_transformers_and_the_same_on_any_number_of_threads(name):
    path = Tiny(name).path()
    ids = text(140)
    engines = [open_engine(path, threads=threads, activations="int8") for threads in (1, 3)]
    assert np.array_equal(*(logits_in_chunks(engine, ids, [-2, -1]) for engine in engines))
    # Random models differ in how much rounding moves them, so transformers' layers set the scale.
    in_transformers = from_pretrained(path, "cpu", activations="int8")[0]
    exact = all_logits(open_engine(path), ids)
    allowed = relative_error(logits_of(in_transformers, torch.tensor([ids]))[0].numpy(), exact)
    assert 1e-4 < relative_error(all_logits(engines[0], ids), exact) < 1.2 * allowed


@pytest.mark.parametrize("change, message", [("cut", "changed after"), ("close", "is closed")])
def test_the_next_step_notices_a_file_that_is_cut_or_closed(tmp_path, change, message):
    qpack.convert(Tiny("qwen3").path(), path := tmp_path / "m.qpack")
    engine = open_engine(path)
    feed = Feed(engine.new_sequence(), [1])
    engine.logits([feed])
    os.truncate(path, 100) if change == "cut" else engine.weights.close()
    with pytest.raises(qpack.QpackError, match=message):
        engine.logits([feed])


@pytest.mark.parametrize(
    "tokens, wanted, message",
    [([320], 1, "no token 320"), ([-1], 1, "no token -1"), ([1] * 257, 1, "context of 256")],
)
def test_what_a_kernel_would_read_out_of_bounds_is_refused(tokens, wanted, message):
    engine = open_engine(Tiny("other/llama").path("F32"))
    with pytest.raises(qpack.QpackError, match=message):
        engine.logits([Feed(engine.new_sequence(), tokens, wanted)])


@pytest.mark.parametrize("name", [*ENGINE_ONLY, "recorded/lfm3", "other/lfm2_moe"])
def test_forks_share_a_prefix_that_ends_inside_a_page_and_a_block(name):
    engine = engine_for(name)
    prefix = text(PAGE_TOKENS + 6)
    sequence = engine.new_sequence()
    engine.logits([Feed(sequence, prefix, 0)])
    sequences = [sequence, sequence.fork(len(prefix))]
    assert sequences[1].tokens == prefix
    endings = [text(9, seed) for seed in (1, 2)]
    found = engine.logits(map(Feed, sequences, endings))
    expected = [all_logits(engine, prefix + ending)[-1] for ending in endings]
    assert worst_error(found, np.stack(expected)) < TOLERANCE


def test_one_position_gets_the_angles_that_it_has_in_a_batch():
    rope = Rope(RopeConfig(64, False, 1e4, 1.5, 4096), 4096)
    # An indexer's first positions are negative.
    positions = np.array([*range(-3, 70), 100_000, 5, 31, 32])
    together, alone = np.zeros((2, len(positions), 64), np.float32)
    rope.write_angles(positions, together)
    for position, row in zip(positions, alone, strict=True):
        rope.write_angles(position[None], row[None])
    assert np.array_equal(alone, together)
