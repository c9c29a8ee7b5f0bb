"""Passes a weight to torch operators: its bytes as tensors, and their layout as a JSON string."""

import weakref
from collections.abc import Sequence
from functools import lru_cache, partial

import msgspec
import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError, UsageError
from qpack.loaders.core.arrays import Arrays
from qpack.loaders.core.backend import Binder, ExpertMatrices, Matrices, Placed, Storage
from qpack.loaders.core.multiplier import Multiplier
from qpack.loaders.core.weight import FusedWeight, Weight, members_of
from qpack.loaders.load import binder_for


def lend(weight: Weight | FusedWeight) -> tuple[list[Tensor], str]:
    """A weight's tensors and JSON, which has no name or address so layers share compiled code."""
    arrays = weight._backend.arrays_for(torch.uint8)
    lent = []
    has_experts = len(weight.shape) == 3
    with torch.inference_mode(False):
        for member in members_of(weight):
            member._check_usable(as_matrix=not has_experts)
            lent.append(weight._backend.lend(member._selection, arrays, has_experts))
    tensors = [tensor for tensor, _ in lent]
    storages = [storage for _, storage in lent]
    return tensors, msgspec.json.encode(storages).decode()


@lru_cache(maxsize=256)
def storages_in(text: str) -> list[Storage]:
    return msgspec.json.decode(text, type=list[Storage])


def shape_of(text: str) -> tuple[int, ...]:
    first = storages_in(text)[0]
    rows = sum(storage.rows for storage in storages_in(text))
    return (rows, first.cols) if first.stacked is None else (first.stacked, rows, first.cols)


class StoredWeight(Multiplier):
    def __init__(self, tensors: Sequence[Tensor], text: str) -> None:
        super().__init__("the weight", shape_of(text))
        self.storages = storages_in(text)
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        for tensor, storage in zip(tensors, self.storages, strict=True):
            _check_open(weakref.ref(tensor))
            found = (tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous())
            if found != (torch.uint8, (storage.nbytes,), tensors[0].device, True):
                raise UsageError(f"a tensor of {found[:3]} does not hold a weight of {storage}")

    @staticmethod
    def of(tensors: Sequence[Tensor], text: str) -> "StoredWeight":
        """The StoredWeight for these tensors, cached on the first so kernels are picked once."""
        prepared = vars(tensors[0]).setdefault("qpack_prepared", {})
        key = (text, *map(Tensor.data_ptr, tensors))
        if key not in prepared:
            prepared[key] = StoredWeight(tensors, text)
        weight: StoredWeight = prepared[key]
        return weight

    def _prepare(self) -> Matrices:
        binder, placed, arrays = self._bind()
        return binder.matrices(placed, lambda _: arrays, partial(_hold, self._tensors))

    def _prepare_experts(self) -> ExpertMatrices:
        binder, placed, arrays = self._bind()
        return binder.experts(placed, lambda _: arrays, partial(_hold, self._tensors))

    def _bind(self) -> tuple[Binder, Placed, Arrays]:
        tensors = [_check_open(tensor) for tensor in self._tensors]
        binder = binder_for(self.storages[0].processor, tensors[0].device.index)
        arrays = binder.arrays(torch=True)
        if not arrays.holds(tensors[0]):
            raise UsageError(f"the weight is on {tensors[0].device}, not where it was loaded")
        return binder, list(zip(map(arrays.address, tensors), self.storages, strict=True)), arrays


def _hold(references: Sequence["weakref.ref[Tensor]"]) -> object:
    return [_check_open(reference).untyped_storage() for reference in references]


def _check_open(reference: "weakref.ref[Tensor]") -> Tensor:
    if (tensor := reference()) is None or tensor.ndim != 1:
        raise QpackError("the model that this weight came from is closed")
    return tensor
