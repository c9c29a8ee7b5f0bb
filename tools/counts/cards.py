"""The cards that the counts are for, as devices that record launches and run nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from qpack.loaders.gpu.self_tests.results import SelfTests
from testing.interpreted_device import InterpretedDevice

# The compute capability and the multiprocessors.
CARDS = {"RTX 3090": (86, 82), "RTX 4090": (89, 128), "RTX 5090": (120, 170), "H100": (90, 132)}


@contextmanager
def recording(card: str) -> Iterator[InterpretedDevice]:
    """Its `launch` and `gemm` are mocks, and every self-test counts as passed."""
    device = InterpretedDevice(*CARDS[card])
    device.poisons_new_arrays = False
    with (
        mock.patch.multiple(device, launch=mock.DEFAULT, gemm=mock.DEFAULT),
        mock.patch.object(SelfTests, "fault", return_value=None),
    ):
        yield device
