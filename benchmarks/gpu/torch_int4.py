"""torch's int4 matmul, in groups of 32, on random weights of the same shape."""

import importlib.util
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from qpack.bench.gpu.contenders import Trial, checked_rows, relative_error
from qpack.bench.gpu.rig import Rig
from qpack.loaders.gpu.runtime.device import Array2D

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32
_ZERO_CODE = 8
_OLDEST_ARCH = 80
_ROW_MULTIPLE = 8
_TILE_COLS = 16


def why_unavailable(arch: int) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    import torch

    if not torch.cuda.is_available():
        return "this torch has no CUDA"
    return f"it needs sm_{_OLDEST_ARCH}" if arch < _OLDEST_ARCH else None


def pack(codes: "Tensor") -> "Tensor":
    import torch

    inner_tiles = next(n for n in (8, 4, 2) if codes.shape[1] % (n * _TILE_COLS) == 0)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
    return cast("Tensor", torch.ops.aten._convert_weight_to_int4pack(pairs, inner_tiles))


def multiply(x: "Tensor", packed: "Tensor", scales_and_zeros: "Tensor") -> "Tensor":
    import torch

    return cast("Tensor", torch.ops.aten._weight_int4pack_mm(x, packed, GROUP, scales_and_zeros))


def on_stream(rig: Rig) -> AbstractContextManager[object]:
    import torch

    external: Any = torch.cuda.ExternalStream
    return torch.cuda.stream(external(rig.stream.handle, rig.device.label))


class TorchInt4:
    # Its weights, inputs and results are all bfloat16.
    tolerance = 1e-2

    def __init__(self, rig: Rig, rows: int, cols: int) -> None:
        import torch

        self._rig = rig
        self._rows = checked_rows(rows).tolist()
        rows += -rows % _ROW_MULTIPLE
        with on_stream(rig):
            codes = torch.randint(16, (rows, cols), dtype=torch.uint8, device=rig.device.label)
            factors = (torch.rand(cols // GROUP, rows, 2, device=codes.device) / 100).bfloat16()
            packed = pack(codes)
            self.nbytes = int(packed.nbytes + factors.nbytes)
            copies = range(rig.copies_to_rotate(self.nbytes))
            self._copies = [(packed.clone(), factors.clone()) for _ in copies]
            scales, zeros = factors[:, self._rows].double().repeat_interleave(GROUP, 0).unbind(2)
            self._truth = (codes[self._rows].double() - _ZERO_CODE).T * scales + zeros

    def trial(self, x: NDArray[np.float16], on_device: Array2D) -> Trial:
        import torch

        with on_stream(self._rig):
            inputs = torch.from_numpy(x).to(self._rig.device.label, torch.bfloat16)

        def call(packed: "Tensor", factors: "Tensor") -> "Tensor":
            with on_stream(self._rig):
                return multiply(inputs, packed, factors)

        def error() -> float:
            with on_stream(self._rig):
                found = call(*self._copies[-1])[:, self._rows].double().cpu().numpy()
                return relative_error(found, (inputs.double() @ self._truth).cpu().numpy())

        return Trial([partial(call, *copy) for copy in self._copies], error)
