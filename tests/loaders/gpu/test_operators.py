"""Attention and the recurrent kernels against their NumPy forms, around their boundaries."""

from contextlib import closing

import numpy as np
import pytest

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.gpu.dispatch import Dispatcher
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.operators import samples
from qpack.loaders.operators.attention import Attend, RopeStore, relative_keys_of
from qpack.loaders.operators.batch import PAGE_TOKENS, Batch, CacheMemory, KvLayer
from qpack.loaders.operators.memory import HostMemory
from qpack.loaders.operators.recurrent import Conv
from tests.support.matrix import case

CONTEXT = 512


def run_on(memory, operators):
    dispatcher = Dispatcher(memory, memory.stream.device.arch, CONTEXT)
    with memory.using():
        for operator in operators:
            dispatcher.queue(operator)


def agrees(gpu, problems, dtype="float32"):
    with closing(GpuMemory(gpu.device)) as memory:
        return samples.agree(problems, memory, lambda some: run_on(memory, some), dtype)


def batch_of(caches, runs):
    batch = Batch(sum(map(len, runs)))
    batch.fill(list(zip(caches, runs, strict=True)))
    return batch


def attention(memory, runs, heads, kv_heads, sizes, dtype, window=None, is_latent=False, **options):
    """Queries at `runs`, a range for each sequence. Each has one more key, whose value is NaN."""
    random = np.random.default_rng(0)
    is_exact = dtype == "bfloat16" and isinstance(memory, HostMemory)
    layer = KvLayer(kv_heads, *sizes, "float32" if is_exact else dtype, 0, window, is_latent)
    caches = [CacheMemory(memory) for _ in runs]
    for cache, run in zip(caches, runs, strict=True):
        for number in range(ceil_div(run.stop + 1, PAGE_TOKENS)):
            cache.table_of(layer).add(number, layer.page_bytes)
    stored = batch_of(caches, [range(run.stop + 1) for run in runs])
    keys, values = (random.standard_normal((stored.size, kv_heads, n), np.float32) for n in sizes)
    for run in stored.runs:
        keys[run.rows.stop - 1] = values[run.rows.stop - 1] = np.nan
    store = RopeStore(stored, layer, keys[:, :1].copy(), keys, None if is_latent else values)
    batch = batch_of(caches, runs)
    queries = 2 * random.standard_normal((batch.size, heads, sizes[0]), np.float32)
    out = np.zeros((batch.size, heads, sizes[1]), np.float32)
    return store, Attend(batch, layer, queries, out, sizes[0] ** -0.5, **options)


def attends_rightly(gpu, runs, heads=2, kv_heads=1, sizes=(64, 64), dtype="float16", **options):
    def problems(memory):
        store, attend = attention(memory, runs, heads, kv_heads, sizes, dtype, **options)
        yield samples.Sample([store, attend], attend.out)

    return agrees(gpu, problems, dtype)


@pytest.mark.parametrize("multiprocessors", [1, 40])
@pytest.mark.parametrize("window", [None, 40])
def test_single_tokens_around_each_boundary(gpu, monkeypatch, multiprocessors, window):
    monkeypatch.setattr(gpu.device, "multiprocessors", multiprocessors)
    runs = [range(last, last + 1) for last in (0, 1, 39, 40, 63, 64, 127, 128, 160, 290)]
    assert attends_rightly(gpu, runs, window=window)
    assert ("merge_splits" in gpu.launched) == (multiprocessors > 1)


@pytest.mark.parametrize("window", [None, 1, 40])
def test_prompts_that_share_tiles_of_queries(gpu, window):
    runs = [range(1), range(100, 135), range(63, 65), range(33)]
    assert attends_rightly(gpu, runs, heads=6, kv_heads=2, window=window)
    assert gpu.launched[-1].startswith("tiled_attention")


@pytest.mark.parametrize("run", [range(200, 202), range(120, 155)], ids=["split", "tiled"])
def test_relative_positions_and_a_mask_that_hides_whole_tiles(gpu, run):
    random = np.random.default_rng(0)
    mask = random.integers(0, 1 << 62, (len(run), 2))
    mask[:, 0] &= ~((1 << 33) - 1)
    options = {
        "relative_queries": random.standard_normal((len(run), 4, 5), np.float32),
        "relative_keys": relative_keys_of(random.standard_normal((70, 5), np.float32)),
        "block_mask": mask,
        "block_tokens": 2,
    }
    assert attends_rightly(gpu, [run], heads=4, kv_heads=2, **options)
    assert any(name.endswith("_biased") for name in gpu.launched)


@pytest.mark.parametrize(
    "heads, sizes, dtype, is_latent",
    [
        case(3, (43, 27), "float16", False, name="odd sizes", is_core=True),
        case(9, (80, 80), "bfloat16", False, name="two groups", is_core=False),
        case(2, (256, 256), "float32", False, name="float32", is_core=False),
        case(8, (576, 512), "float16", True, name="latent", is_core=False),
    ],
)
def test_head_sizes_and_groups_with_sinks_and_a_cap(gpu, heads, sizes, dtype, is_latent):
    options = {"score_cap": 2.5, "sinks": np.arange(heads, dtype=np.float32)}
    for run in (range(69, 70), range(20, 37)):
        assert attends_rightly(gpu, [run], heads, 1, sizes, dtype, is_latent=is_latent, **options)


@pytest.mark.parametrize("tokens", [1, 9], ids=["split", "tiled"])
@pytest.mark.parametrize("spoiled", ["keys", "values"])
def test_a_live_nan_reaches_only_its_own_heads_and_sequence(gpu, spoiled, tokens):
    with closing(GpuMemory(gpu.device)) as memory:
        runs = [range(30, 30 + tokens)] * 2
        store, attend = attention(memory, runs, 4, 2, (64, 64), "float16")
        getattr(store, spoiled)[20, 1, 3] = np.nan
        run_on(memory, [store, attend])
        is_nan = np.isnan(memory.read(attend.out)).any(2)
    assert is_nan.tolist() == [[False, False, True, True]] * tokens + [[False] * 4] * tokens


@pytest.mark.parametrize("taps", [1, 2, 4])
def test_a_convolution_of_runs_shorter_and_longer_than_its_state(gpu, taps):
    def problems(memory):
        random = np.random.default_rng(0)
        weights = random.standard_normal((taps, 300), np.float32)
        caches = [CacheMemory(memory, Conv.state_size(*weights.shape)) for _ in range(4)]
        for lengths in ([1, 2, 3, 7], [5, 1, 4, 2], [2, 3, 1, 1]):
            batch = batch_of(caches, [range(length) for length in lengths])
            x = random.standard_normal((batch.size, 300), np.float32)
            out = np.zeros_like(x)
            yield samples.Sample([Conv(batch, 0, x, weights, out)], out)

    assert agrees(gpu, problems)


def test_a_delta_rule_whose_size_ends_inside_a_slice(gpu):
    assert agrees(gpu, samples.delta_rule_samples)
