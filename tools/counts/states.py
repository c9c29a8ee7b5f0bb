"""The bytes that a delta net's decode step moves, as the interpreter counts loads and stores."""

from unittest import mock

from qpack.loaders.engine.engine import Feed
from qpack.loaders.gpu.self_tests.results import SelfTests
from qpack.loaders.operators.batch import STATE_ITEM_BYTES
from testing.interpreted_device import InterpretedDevice
from .launches import engine_on, writer_of


def traffic() -> float:
    """For a layer of Qwen3.6-35B-A3B, over one read and one write of its states.

    It counts every launch between the layer's two matmuls.
    """
    device = InterpretedDevice()
    write = writer_of("Qwen3.6-35B-A3B", block_count=1)
    with (
        mock.patch.object(SelfTests, "fault", return_value=None),
        engine_on(device, write) as engine,
    ):
        device.count_traffic = True
        device.launches.clear()
        engine.hidden_states([Feed(engine.new_sequence(), [1])])
        state_bytes = engine.cache_layout.state_size * STATE_ITEM_BYTES
    names = [launch.name for launch in device.launches]
    first, second, *_ = (index for index, name in enumerate(names) if name.startswith("matmul_"))
    moved = sum(launch.traffic.bytes_moved() for launch in device.launches[first + 1 : second])
    return float(moved / (2 * state_bytes))
