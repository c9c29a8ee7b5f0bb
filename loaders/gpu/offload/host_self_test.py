"""The self-test of pinned host memory, which kernels must be able to read and write."""

import numpy as np

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.core.offload import PinningError
from qpack.loaders.gpu.catalog import COPY_BYTES
from qpack.loaders.gpu.launch.dense import copy_bytes
from qpack.loaders.gpu.runtime.device import Device, Stream
from qpack.loaders.gpu.self_tests.results import self_tests
from .host_memory import pin

# More than a page.
_TEST_BYTES = 5000 * 16


def require_host_memory(gpu: Device) -> None:
    """Raise a PinningError unless the test passes.

    The result is not cached, since it depends on the machine's state as well as on its driver.
    """
    failure = f"pinned host memory failed its self-test on {gpu.name}"
    try:
        self_tests(gpu).require(COPY_BYTES)
        is_right = _copies_between_pieces(gpu)
    except DeviceError as error:
        raise PinningError(f"{failure}: {error}") from error
    if not is_right:
        raise PinningError(f"{failure}: a kernel's copy of it differs")


def _copies_between_pieces(gpu: Device) -> bool:
    """As in a load, the host fills the memory only after it is pinned."""
    expected = np.random.default_rng(0).integers(0, 256, _TEST_BYTES, np.uint8)
    with gpu.beside_captures(), pin(gpu, [_TEST_BYTES] * 2, "the test") as (source, target):
        source.data[:] = expected
        with gpu.new_stream() as stream:
            copy_bytes(Stream(gpu, stream), target.address, source.address, _TEST_BYTES)
        return np.array_equal(target.data, expected)
