"""Binds weights at addresses that a GPU can read to the GPU's kernels."""

from qpack.loaders.core.arrays import Arrays, ArraysFor
from qpack.loaders.core.backend import Binder, ExpertMatrices, Hold, Matrices, Placed
from qpack.loaders.gpu.runtime.device import Device
from .autotuning import Tuning
from .experts import GpuExperts
from .matrices import GpuMatrices


class GpuBinder(Binder):
    """The GPU's Binder. `arch` is what the load planned for, which may be older than the GPU."""

    def __init__(self, gpu: Device, arch: int) -> None:
        self._gpu = gpu
        self._arch = arch
        self._tuning = Tuning(gpu)

    def arrays(self, torch: bool) -> Arrays:
        return self._gpu.arrays(torch)

    def matrices(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> Matrices:
        return GpuMatrices(placed, self._tuning, self._arch, arrays_for, hold)

    def experts(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> ExpertMatrices:
        return GpuExperts(placed, self._tuning, self._arch, arrays_for, hold)
