"""A weight as operators take it: its bytes as tensors, and a text that says what they hold."""

import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError, UsageError
from qpack.format_spec.layouts.ggml_types import type_by_name
from .. import discovery
from ..arrays import TorchArrays
from ..backend import Matrices, Stacks, Storage
from ..cpu import Blocks, CpuMatrices, CpuStacks
from ..gpu.matmul.matrices import GpuMatrices
from ..gpu.matmul.stacks import GpuStacks
from ..gpu.matmul.winners import Tuning
from ..multiplier import Multiplier
from ..weight import FusedWeight, Weight, members_of


def lend(weight: Weight | FusedWeight) -> tuple[list[Tensor], str]:
    """The text holds no name or address, so that like layers share their compiled code."""
    arrays, lent = weight._backend.arrays_for(torch.uint8), []
    is_stack = len(weight.shape) == 3
    with torch.inference_mode(False):
        for member in members_of(weight):
            member._check_usable(as_matrix=not is_stack)
            lent.append(weight._backend.lend(member._selection, arrays, is_stack))
    return [tensor for tensor, _ in lent], msgspec.json.encode([s for _, s in lent]).decode()


@lru_cache(maxsize=256)
def storages_in(text: str) -> list[Storage]:
    return msgspec.json.decode(text, type=list[Storage])


def shape_of(text: str) -> tuple[int, ...]:
    first, rows = storages_in(text)[0], sum(storage.rows for storage in storages_in(text))
    return (rows, first.cols) if first.stacked is None else (first.stacked, rows, first.cols)


class StoredWeight(Multiplier):
    def __init__(self, tensors: Sequence[Tensor], text: str) -> None:
        super().__init__("the weight", shape_of(text))
        self.storages, self._tensors = storages_in(text), [weakref.ref(t) for t in tensors]
        for tensor, storage in zip(tensors, self.storages, strict=True):
            _check_open(weakref.ref(tensor))
            found = (tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous())
            if found != (torch.uint8, (storage.nbytes,), tensors[0].device, True):
                raise UsageError(f"a tensor of {found[:3]} does not hold a weight of {storage}")

    @staticmethod
    def of(tensors: Sequence[Tensor], text: str) -> "StoredWeight":
        """Kept on the first tensor, so that its kernels are picked only once."""
        prepared = vars(tensors[0]).setdefault("qpack_prepared", {})
        if (key := (text, *map(Tensor.data_ptr, tensors))) not in prepared:
            prepared[key] = StoredWeight(tensors, text)
        weight: StoredWeight = prepared[key]
        return weight

    def _prepare(self) -> Matrices:
        on_cpu, on_gpu = self._locate()
        return CpuMatrices(*on_cpu) if on_cpu else GpuMatrices(*on_gpu)

    def _prepare_stacks(self) -> Stacks:
        on_cpu, on_gpu = self._locate()
        return CpuStacks(on_cpu[0], self.shape[0], on_cpu[1]) if on_cpu else GpuStacks(*on_gpu)

    def _locate(self) -> tuple[Any, Any]:
        """The arguments for the CPU's matrices, or else for a GPU's."""
        tensors = [_check_open(tensor) for tensor in self._tensors]
        pairs = list(zip(tensors, self.storages, strict=True))
        gpu = discovery.open_gpu(tensors[0].device.index) if self.storages[0].arch else None
        arrays = gpu.arrays(torch=True) if gpu else TorchArrays("cpu")
        if not arrays.holds(tensors[0]):
            raise UsageError(f"the weight is on {tensors[0].device}, not where it was loaded")
        if gpu is None:
            return ([_blocks_in(*pair) for pair in pairs], lambda _: arrays), None
        placed = [(arrays.address(tensor), storage) for tensor, storage in pairs]
        return None, (placed, Tuning(gpu), lambda _: arrays, partial(_check_open, self._tensors[0]))


def _check_open(reference: "weakref.ref[Tensor]") -> Tensor:
    if (tensor := reference()) is None or tensor.ndim != 1:
        raise QpackError("the model that this weight came from is closed")
    return tensor


def _blocks_in(tensor: Tensor, storage: Storage) -> Blocks:
    rows = storage.rows * (1 if storage.stacked is None else storage.stacked)
    blocks = tensor.detach().numpy().reshape(max(rows, 1), storage.nbytes // max(rows, 1))
    kind = type_by_name(storage.format)
    return Blocks(kind, range(rows), storage.cols, lambda some: blocks[some.start : some.stop])
