"""The expert cache changes no result, and moves only the bytes that its policy misses."""

import numpy as np
import pytest

import qpack
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.matmul import gemm
from qpack.loaders.gpu.self_tests.cache_policy import HALF_LIFE_TOKENS, Policy
from qpack.loaders.gpu.self_tests.results import self_tests
from testing.models import random_blocks
from testing.products import activations, make_artifact, random_ids, same_bits
from testing.standin.machine import machine

EXPERTS, CHOSEN, EACH = 12, 3, 32 * 144
TENSORS = {name: random_blocks("Q4_K", EXPERTS, 32, 256, seed=i) for i, name in enumerate("abc")}


def with_slots(gpu, tmp_path, slots):
    model = gpu.load(make_artifact(tmp_path, TENSORS), gpu_memory=slots * (EACH + 24) + 1024)
    assert model.report.cached_share == slots / (3 * EXPERTS)
    return model


def multiply(gpu, weight, ids):
    ids = np.atleast_2d(ids)
    return weight.matmul(gpu.put(activations(len(ids), 256)), experts=gpu.put(ids))


def experts_read(gpu, weight, ids):
    """How many experts' worth of bytes a matmul reads from host memory."""
    memory = machine.gpus[0].kernel_memory if gpu.is_cuda else gpu.device.memory
    before = memory.bus_bytes
    gpu.get(multiply(gpu, weight, ids))
    return (memory.bus_bytes - before) / EACH


@pytest.fixture
def simulated(gpu):
    if gpu.is_cuda and "stand-in" not in gpu.device.name:
        pytest.skip("a GPU does not count the bytes on its bus")
    return gpu


@pytest.mark.parametrize(
    ("kinds", "rows", "options"),
    [
        (["Q4_K", "Q6_K", "F16"], 32, {}),
        (["Q4_K", "Q4_K", "Q4_K"], 32, {"arch": "sm_70", "scales": "wide"}),
        (["Q6_K", "Q6_K", "F32"], 5, {"only": "c"}),
        (["Q4_K", "Q4_K", "Q6_K"], 32, {}),
    ],
    ids=["mixed", "wide", "raw and unaligned", "packed"],
)
@pytest.mark.filterwarnings("ignore::qpack.QpackWarning")
def test_any_cap_any_ids_and_any_order_give_the_same_bits(
    gpu, tmp_path, monkeypatch, kinds, rows, options
):
    monkeypatch.setattr(gemm, "SLICE_BYTES", 5 * 2 * EACH)
    tensors = {
        n: random_blocks(k, EXPERTS, rows, 256, seed=ord(n))
        for n, k in zip("abc", kinds, strict=True)
    }
    path, rng = make_artifact(tmp_path, tensors, **options), np.random.default_rng(0)
    calls = [
        (names, rng.integers(0, EXPERTS, (tokens, CHOSEN)))
        for tokens in (1, 1, 40, 1, 3, 16, 1, 8, 1)
        for names in rng.permutation(["ab", "c", "a", "bb"])[:3]
    ]

    def results(limit):
        with gpu.load(path, gpu_memory=limit) as model:
            fused = ((qpack.fuse(model[name] for name in names), ids) for names, ids in calls)
            return [gpu.get(multiply(gpu, *call)) for call in fused], model.report

    expected, report = results(None)
    for share in (0, 0.1, 0.4, 0.99):
        found, own = results(int(share * report.nbytes))
        assert own.host_bytes == report.nbytes and (own.expert_cache_bytes > 0) == (share > 0)
        assert all(map(same_bits, found, expected))


def test_ids_out_of_range_and_a_shard_s_absent_experts(gpu, tmp_path):
    if not gpu.is_cuda:
        pytest.skip("ids on the host are checked before any kernel")
    path, ids = make_artifact(tmp_path, TENSORS), np.array([[1, -1, 99], [5, 5, 1 << 40]])
    shards = {"*": qpack.Shard("experts", 1, 2)}
    loads = (gpu.load(path, shards=shards, gpu_memory=limit) for limit in (None, 4 * EACH))
    assert same_bits(*(gpu.get(multiply(gpu, model["a"], ids)) for model in loads))


@pytest.mark.parametrize("slots", [0, 2, 9, 35])
def test_the_kernel_misses_what_the_measured_policy_misses(simulated, tmp_path, slots):
    model, rng = with_slots(simulated, tmp_path, slots), np.random.default_rng(0)
    policy, hits, tokens = Policy(slots, 3 * HALF_LIFE_TOKENS), 0, 40
    for token in range(tokens):
        # Some experts are favoured, and halfway through, others.
        odds = np.roll(0.7 ** np.arange(EXPERTS), 5 * (2 * token // tokens))
        for names in ("ab", "c"):
            ids = rng.choice(EXPERTS, CHOSEN, replace=False, p=odds / odds.sum())
            hits += (own := policy.use(names, ids.tolist()))
            weight = qpack.fuse(model[name] for name in names)
            assert experts_read(simulated, weight, ids) == CHOSEN * len(names) - own
    assert model._backend.hit_rate() == hits / (3 * CHOSEN * tokens)


def test_steps_that_use_every_expert_still_hit_the_cached_share(simulated, tmp_path):
    model, ids = with_slots(simulated, tmp_path, EXPERTS), np.arange(EXPERTS).reshape(-1, CHOSEN)
    for _ in range(4):
        for name in "abc":
            multiply(simulated, model[name], ids)
    assert model._backend.hit_rate() == (3 * EXPERTS) / (4 * 3 * EXPERTS)


@pytest.mark.parametrize("slots", [0, 3])
def test_a_prompt_reads_each_missing_expert_once_and_keeps_the_hot_ones(
    simulated, tmp_path, monkeypatch, slots
):
    monkeypatch.setattr(gemm, "SLICE_BYTES", 5 * EACH)
    weight, hot = with_slots(simulated, tmp_path, slots)["a"], np.array([7, 9, 11])
    assert experts_read(simulated, weight, hot) == 3
    for _ in range(2):
        assert experts_read(simulated, weight, random_ids(400, CHOSEN, EXPERTS)) == EXPERTS - slots
    assert experts_read(simulated, weight, hot) == 3 - slots


@pytest.mark.parametrize("at", [*catalog.CACHE_KERNELS[:2], None])
def test_ctrl_c_between_launches_leaves_the_cache_right(interpreter, tmp_path, monkeypatch, at):
    gpu = interpreter()
    weight, launch = with_slots(gpu, tmp_path, 3)["a"], gpu.device.launch
    expected = multiply(gpu, gpu.load(tmp_path / "model.qpack")["a"], [4, 5, 6])
    multiply(gpu, weight, [1, 2, 3])
    # Their next use will displace the others.
    multiply(gpu, weight, [4, 5, 6])

    def interrupted(stream, kernel, *rest):
        if kernel is at or (at is None and kernel.kind == "matmul"):
            raise KeyboardInterrupt
        launch(stream, kernel, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu.device, "launch", interrupted)
        multiply(gpu, weight, [4, 5, 6])
    assert same_bits(multiply(gpu, weight, [4, 5, 6]), expected)
    assert experts_read(gpu, weight, [4, 5, 6]) == 0


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_second_stream_in_the_midst_of_a_call_does_without_the_cache(
    interpreter, tmp_path, monkeypatch, tokens
):
    gpu = interpreter()
    model, whole = with_slots(gpu, tmp_path, 3), gpu.load(tmp_path / "model.qpack")
    launch, others, ids = gpu.device.launch, [], random_ids(tokens, CHOSEN, EXPERTS)
    multiply(gpu, model["c"], [0, 1, 2])
    # Their next use will displace the others.
    multiply(gpu, model["a"], [4, 5, 6])

    def overtaken(stream, kernel, *rest):
        if kernel.kind == "matmul":
            monkeypatch.setattr(gpu.device, "launch", launch)
            others.extend(multiply(gpu, model["b"], ids) for _ in range(5))
        launch(stream, kernel, *rest)

    expected = multiply(gpu, whole["a"], [4, 5, 6]), multiply(gpu, whole["b"], ids)
    monkeypatch.setattr(gpu.device, "launch", overtaken)
    assert same_bits(multiply(gpu, model["a"], [4, 5, 6]), expected[0])
    assert [same_bits(other, expected[1]) for other in others] == [True] * 5
    assert experts_read(gpu, model["a"], [4, 5, 6]) == 0


def test_without_its_kernels_experts_are_read_in_place(interpreter, tmp_path):
    gpu = interpreter()
    weight = with_slots(gpu, tmp_path, 9)["a"]
    self_tests(gpu.device)._faults["fetch_experts"] = "fetch_experts failed its self-test"
    with pytest.warns(qpack.FallbackWarning, match="fetch_experts"):
        assert [experts_read(gpu, weight, [1, 2]) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("tokens", [40, 1])
def test_a_graph_replays_the_cache_with_new_ids(gpu, tmp_path, tokens):
    if not gpu.is_cuda:
        pytest.skip("needs CUDA: see `make test-cuda`")
    weight, whole = with_slots(gpu, tmp_path, 5)["a"], gpu.load(tmp_path / "model.qpack")["a"]
    with gpu.xp.cuda.Stream() as stream:
        x, ids = gpu.put(activations(tokens, 256)), gpu.put(random_ids(tokens, CHOSEN, EXPERTS))
        weight.matmul(x, experts=ids)
        stream.begin_capture()
        y = weight.matmul(x, experts=ids)
        graph = stream.end_capture()
        for step in range(6):
            ids[...] = (ids + step) % EXPERTS
            graph.launch(stream)
            assert same_bits(y.get(), whole.matmul(x, experts=ids).get())
