"""How decode attention fills each card, and how often it reads the KV cache."""

import math

import torch

from qpack.loaders.torch.decode_attention import LivePositions, attend_to_live
from tests.support.interpreted_device import InterpretedDevice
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


def _attend(device: InterpretedDevice, model: str, slots: int, live: int) -> torch.Tensor:
    """Gives the KV cache."""
    heads, kv_heads, size = HEADS[model]
    queries, cache = torch.zeros(heads, size).half(), torch.zeros(2, kv_heads, slots, size).half()
    positions = LivePositions(device, torch.tensor([live - 1]), None)
    assert attend_to_live(queries, cache[0], cache[1], positions, 1.0) is not None
    return cache


def thread_blocks(card: str) -> int:
    """The fewest that any of the models launches, at POSITIONS. No kernel runs."""
    with recording(card) as device:
        for model in HEADS:
            _attend(device, model, POSITIONS, POSITIONS)
        launches = [call.args for call in device.launch.call_args_list]
    return min(math.prod(grid) for _, kernel, grid, *_ in launches if kernel.kind == "attention")


def traffic(model: str, slots: int = 256, live: int = 150) -> float:
    """The bytes that the interpreter reads from a KV cache, over those that are live."""
    device = InterpretedDevice()
    device.count_traffic = True
    cache = _attend(device, model, slots, live)
    reads = device.launches[-2].traffic.read_counts(cache.data_ptr(), cache.nbytes)
    return float(reads.sum() / (cache.nbytes * live / slots))
