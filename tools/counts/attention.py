"""How attention fills each card, and how often it reads the KV cache."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.gpu.dispatch import Dispatcher
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.gpu.self_tests.results import SelfTests
from qpack.loaders.operators.attention import Attend
from qpack.loaders.operators.batch import PAGE_TOKENS, Batch, CacheMemory, KvLayer
from qpack.loaders.operators.memory import Block
from testing.interpreted_device import InterpretedDevice
from .cards import recording

# Query heads, KV heads and their size, in the layers that have no sliding window.
HEADS = {
    "Llama-3-8B": (32, 8, 128),
    "Qwen3-30B-A3B": (32, 4, 128),
    "gpt-oss-20b": (64, 8, 64),
    "Gemma 4 26B-A4B": (16, 2, 512),
    "Qwen3.6-35B-A3B": (16, 2, 256),
}
POSITIONS = 8192
PROMPT = 2048


@contextmanager
def _attending(
    device: InterpretedDevice, model: str, positions: range
) -> Iterator[tuple[KvLayer, list[Block]]]:
    """Runs the attention of these tokens as the engine would. Gives the layer and its pages."""
    heads, kv_heads, size = HEADS[model]
    layer = KvLayer(kv_heads, size, size, "float16")
    with (
        closing(GpuMemory(device)) as memory,
        mock.patch.object(SelfTests, "fault", return_value=None),
    ):
        caches = CacheMemory(memory)
        for number in range(ceil_div(positions.stop, PAGE_TOKENS)):
            caches.full.add(number, layer.page_bytes)
        batch = Batch(len(positions))
        batch.fill([(caches, positions)])
        queries = memory.array([batch.size, heads, size], np.float16, "queries")
        out = memory.array(queries.shape, np.float16, "results")
        Dispatcher(memory, device.arch, POSITIONS).queue(Attend(batch, layer, queries, out, 1.0))
        device.wait(memory.stream.handle)
        yield layer, list(caches.full.pages.values())


def thread_blocks(card: str) -> int:
    """The fewest that any of the models launches, at POSITIONS. No kernel runs."""
    counts = []
    for model in HEADS:
        with recording(card) as device, _attending(device, model, range(POSITIONS - 1, POSITIONS)):
            counts.append(math.prod(device.launch.call_args_list[0].args[2]))
    return min(counts)


def _counting_device() -> InterpretedDevice:
    device = InterpretedDevice()
    device.count_traffic = True
    return device


def traffic(model: str, live: int = 150) -> float:
    """The bytes that the interpreter reads from a KV cache in a decode step, over the live ones."""
    device = _counting_device()
    with _attending(device, model, range(live - 1, live)) as (layer, pages):
        found = device.launches[0].traffic
        read = sum(found.read_counts(page.address, page.nbytes).sum() for page in pages)
    return float(read / (layer.page_bytes * live / PAGE_TOKENS))


def prefill_reads(model: str) -> float:
    """How often a prompt reads the key that it reads most, for each query head that shares it.

    That is the first key. Interpreting the whole launch would take an hour, so this counts its
    thread blocks, and interprets a shorter prompt to see how often one of them reads a key.
    """
    heads, kv_heads, _ = HEADS[model]
    group = heads // kv_heads
    with recording("H100") as device, _attending(device, model, range(PROMPT)):
        (launch,) = device.launch.call_args_list
    device = _counting_device()
    with _attending(device, model, range(20)) as (_, pages):
        (short,) = device.launches
        assert short.name == launch.args[1].name
        most = short.traffic.read_counts(pages[0].address, pages[0].nbytes).max()
    return float(most * math.prod(launch.args[2]) / math.prod(short.grid) / group)
