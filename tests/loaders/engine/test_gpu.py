"""Batches, chunks, trimming and greedy decoding on a GPU, against fresh runs on the CPU."""

import gc
import re
from functools import partial

import numpy as np
import pytest

import qpack
from qpack.loaders.engine.engine import Feed
from qpack.loaders.engine.processors import default_dtype
from qpack.loaders.gpu.self_tests import results as self_test_results
from qpack.loaders.models.header import Header
from qpack.loaders.operators.batch import PAGE_TOKENS
from testing import standin
from testing.engines import all_logits, logits_in_chunks, open_engine
from tests.loaders.engine.texts import continue_with, text
from tests.support.cpu import worst_error
from tests.support.files.nvfp4 import IN_NVFP4, in_nvfp4
from tests.support.language_models import FIXTURE, write_model
from tests.support.llama_cpp import Tiny
from tools.counts import launches

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
PROMPT = text(5)


def on_both(path, **options):
    return open_engine(path, device="cuda", **options), open_engine(path)


def tokens_of(choices):
    return [choice.token for choice in choices]


def greedy_on_cpu(path, prompt, count, suppressed=()):
    engine = open_engine(path)
    ids = list(prompt)
    for _ in range(count):
        logits = all_logits(engine, ids)[-1]
        logits[list(suppressed)] = -np.inf
        ids.append(int(logits.argmax()))
    return ids[len(prompt) :]


def after_prompt(engine, prompt):
    """A sequence with all but the prompt's last token, and that token."""
    sequence = engine.new_sequence()
    engine.hidden_states([Feed(sequence, prompt[:-1], 0)])
    return sequence, prompt[-1]


@pytest.mark.parametrize(
    "name, dtype",
    [("other/lfm2", "float32"), ("other/qwen3_5_text", "float16"), ("gemma2", "bfloat16")],
)
def test_sequences_that_share_steps_and_cross_a_page(gpu, name, dtype):
    engine, reference = on_both(Tiny(name).path("F32"), dtype=dtype)
    texts = [text(PAGE_TOKENS + 2), text(30, seed=1)]
    expected = [all_logits(reference, ids) for ids in texts]
    sequences = [engine.new_sequence() for _ in texts]
    # For each sequence, how many tokens it adds and how many of their logits it wants.
    steps = [[(PAGE_TOKENS - 21, 0), (3, 3)], [(19, 2), (20, 1)], *[[(1, 1), (1, 1)]] * 4]
    for step in steps:
        feeds = []
        rows = []
        for index, (count, wanted) in enumerate(step):
            end = len(sequences[index].tokens) + count
            feeds.append(Feed(sequences[index], texts[index][end - count : end], wanted))
            rows.append(expected[index][end - wanted : end])
        assert worst_error(engine.logits(feeds), np.concatenate(rows)) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", ["other/llama", "gemma2", "other/qwen3_5_text"])
def test_a_trimmed_sequence_goes_on_as_a_fresh_one(gpu, name):
    engine, reference = on_both(Tiny(name).path("F32"), dtype="float32")
    sequence = engine.new_sequence()
    ids = text(14)
    engine.logits([Feed(sequence, ids[:6])])
    sequence.checkpoint()
    engine.logits([Feed(sequence, ids[6:])])
    for length, least_kept in ((12, 6), (3, 0)):
        ids = ids[:length] + text(2, seed=length)
        logits, kept = continue_with(engine, sequence, ids)
        assert least_kept <= kept <= length
        assert worst_error(logits, all_logits(reference, ids)[-1:]) < TOLERANCES["float32"]


@pytest.mark.parametrize("name", ["granite", "some experts", "gpt_oss"])
def test_second_scales_come_before_any_bias_and_gate(gpu, tmp_path, name):
    model, pattern = IN_NVFP4[name]
    path, expanded = in_nvfp4(Tiny(model), tmp_path, pattern)
    found = all_logits(open_engine(path, device="cuda", dtype="float32"), PROMPT[:3])
    assert worst_error(found, all_logits(open_engine(expanded), PROMPT[:3])) < TOLERANCES["float32"]


@pytest.mark.parametrize(
    "name, arch, dtype",
    [("llama", 90, "float16"), ("gemma3_text", 80, "bfloat16"), ("gemma3_text", 75, "float32")],
)
def test_a_model_that_overflows_float16_gets_a_wider_dtype(name, arch, dtype):
    assert default_dtype(Header.read(Tiny(name).path(), None), arch) == dtype


def test_a_decode_step_stays_one_graph_while_the_cache_grows(gpu, tmp_path):
    path = write_model(tmp_path, num_hidden_layers=1, max_position_embeddings=256).path
    engine = open_engine(path, device="cuda", dtype="float32")
    prompt = text(PAGE_TOKENS - 4)
    choices = engine.greedy_choices(*after_prompt(engine, prompt), 7)
    first = next(choices)
    gpu.launched.clear()
    assert tokens_of([first, *choices]) == greedy_on_cpu(path, prompt, 7)
    assert gpu.launched == []


def test_greedy_decoding_is_one_step_ahead_of_the_host(gpu):
    engine = open_engine(FIXTURE, device="cuda")
    sequence, token = after_prompt(engine, PROMPT)
    choices = engine.greedy_choices(sequence, token, 3)
    first = next(choices).token
    assert sequence.tokens == [*PROMPT, first]
    second, _ = tokens_of(choices)
    assert sequence.tokens == [*PROMPT, first, second]


@pytest.mark.parametrize("switched_off", [(), ("lookahead",)])
def test_greedy_choices_may_take_turns_and_suppress_tokens(gpu, monkeypatch, switched_off):
    monkeypatch.setattr(gpu.device, "switched_off", frozenset(switched_off))
    path = Tiny("other/lfm2").path("F32")
    engine = open_engine(path, device="cuda", dtype="float32")
    plain = greedy_on_cpu(path, PROMPT, 3)
    both = zip(
        engine.greedy_choices(*after_prompt(engine, PROMPT), 3),
        engine.greedy_choices(*after_prompt(engine, PROMPT), 3, suppressed=plain),
        strict=True,
    )
    first, second = map(tokens_of, zip(*both, strict=True))
    assert (first, second) == (plain, greedy_on_cpu(path, PROMPT, 3, plain))


def test_a_graph_is_captured_again_once_a_prompt_has_moved_the_scratch_memory(gpu):
    engine, reference = on_both(FIXTURE, dtype="float32")
    ids = text(24)
    found = logits_in_chunks(engine, ids, [1, 2, 3, 23])
    assert worst_error(found, all_logits(reference, ids)[[0, 1, 2, 22, 23]]) < 1e-4


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_offloaded_experts_give_the_same_bits_from_a_graph(gpu, name):
    def decode(limit):
        with open_engine(Tiny(name).path(), device="cuda", gpu_memory=limit) as engine:
            logits = logits_in_chunks(engine, text(22), [18, 19, 20, 21])
            assert engine.backend.has_graph
            return logits, engine.weights.report, engine.weights._backend.hit_rate()

    logits, report, _ = decode(None)
    dense = sum(tensor.nbytes + 255 for tensor in report.tensors if "_exps.w" not in tensor.name)
    found, report, hit_rate = decode((dense + report.nbytes) // 2)
    assert np.array_equal(found, logits)
    assert 0 < report.cached_share < 1 and 0 < hit_rate < 1


@pytest.mark.parametrize("arch, is_tiled", [(70, False), (75, True)])
def test_an_older_gpu_runs_a_prompt_with_the_attention_that_it_has(interpreter, arch, is_tiled):
    gpu = interpreter(arch)
    engine, reference = on_both(FIXTURE)
    found, expected = (all_logits(model, text(18)) for model in (engine, reference))
    assert worst_error(found, expected) < TOLERANCES["float16"]
    assert any(name.startswith("tiled_attention") for name in gpu.launched) == is_tiled
    with pytest.raises(qpack.QpackError, match="bfloat16 needs sm_80"):
        open_engine(FIXTURE, device="cuda", dtype="bfloat16")


@pytest.mark.parametrize("kind", ["tiled_attention", "route_tokens"])
def test_a_simpler_kernel_takes_over_after_a_failed_self_test(
    interpreter, tmp_path, monkeypatch, kind
):
    gpu = interpreter()
    tests = self_test_results.self_tests(gpu.device)
    fault = tests.fault
    monkeypatch.setattr(tests, "fault", lambda k: "it is wrong" if k.kind == kind else fault(k))
    engine, reference = on_both(Tiny("mixtral").path())
    with pytest.warns(qpack.FallbackWarning, match="it is wrong"):
        found = logits_in_chunks(engine, text(18), [17])
    assert worst_error(found, all_logits(reference, text(18))[-2:]) < TOLERANCES["float16"]
    assert not any(name.startswith(kind) for name in gpu.launched)


@pytest.mark.parametrize(
    "name, dtype, kinds",
    [
        ("other/qwen3_next", "float32", {"conv", "delta_rule", "pointwise", "choose_experts"}),
        ("other/qwen3_next", "float16", {"normalize", "sum_experts", "keep_rows"}),
        ("other/deepseek_v3", "float32", {"rope_store"}),
        ("other/llama", "bfloat16", {"split_attention"}),
        ("granitemoe", "float32", {"epilogue"}),
    ],
)
def test_numpy_takes_the_place_of_a_kernel_that_has_no_simpler_one(
    gpu, monkeypatch, name, dtype, kinds
):
    """The kernels have filled the caches before they fail, so NumPy must share their layouts."""
    engine, reference = on_both(Tiny(name).path("F32"), dtype=dtype)
    ids = text(8)
    sequence = engine.new_sequence()
    engine.logits([Feed(sequence, ids[:3])])
    tests = self_test_results.self_tests(gpu.device)
    fault = tests.fault
    failing = {*kinds, "route_tokens"}
    with monkeypatch.context() as patch, pytest.warns(qpack.FallbackWarning) as caught:
        patch.setattr(tests, "fault", lambda k: f"bad {k.kind}" if k.kind in failing else fault(k))
        found = [engine.logits([Feed(sequence, some)]) for some in (ids[3:5], ids[5:6], ids[6:7])]
    found.append(engine.logits([Feed(sequence, ids[7:])]))
    assert worst_error(np.concatenate(found), all_logits(reference, ids)[4:]) < TOLERANCES[dtype]
    said = [str(warning.message) for warning in caught if "NumPy" in str(warning.message)]
    assert {re.search(r"bad (\w+)", message)[1] for message in said} == kinds
    assert not engine.backend.has_graph


def test_a_cache_that_has_no_room_to_grow_is_refused_and_stays_right(interpreter):
    device = interpreter().device
    engine, reference = on_both(FIXTURE)
    first, second = engine.new_sequence(), engine.new_sequence()
    engine.logits([Feed(first, PROMPT)])
    device.capacity = device.used
    with pytest.raises(qpack.DeviceError, match="the KV cache needs"):
        engine.logits([Feed(second, PROMPT)])
    # A sequence that is dropped makes room.
    del first
    gc.collect()
    found = engine.logits([Feed(second, PROMPT)])
    assert worst_error(found, all_logits(reference, PROMPT)[-1:]) < TOLERANCES["float16"]


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_all_memory_is_freed_with_a_step_still_queued(interpreter, is_closed):
    device = interpreter().device
    engine = open_engine(FIXTURE, device="cuda")
    sequence, token = after_prompt(engine, PROMPT)
    next(engine.greedy_choices(sequence, token, 3))
    if is_closed:
        engine.close()
        with pytest.raises(qpack.QpackError, match="is closed"):
            engine.logits([Feed(sequence, [1])])
    else:
        del engine, sequence
        gc.collect()
    assert device.used == 0


@pytest.mark.standin
def test_the_counted_launches_are_the_nodes_of_cuda_s_graph(gpu, tmp_path, monkeypatch):
    write = partial(launches.write_small_llama, layers=2)
    engine = open_engine(write(tmp_path), device="cuda")
    runtime, nodes = gpu.xp.cuda.runtime, []
    instantiate = runtime.graphInstantiate

    def noting(graph):
        nodes.append(len(standin.machine.lookup(graph)))
        return instantiate(graph)

    monkeypatch.setattr(runtime, "graphInstantiate", noting)
    list(engine.greedy_choices(engine.new_sequence(), 1, 3))
    assert nodes == [len(launches.of_a_step(write))]
