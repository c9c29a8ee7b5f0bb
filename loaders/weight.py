"""A loaded tensor, and several fused into one."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from ..format_spec.base.errors import QpackError, UsageError
from .arrays import Array, Arrays, describe, dtype_name, is_torch
from .backend import Backend, Selection
from .dtypes import FLOATS, INDICES
from .multiplier import Multiplier, whole_number


class Weight(Multiplier):
    """One tensor of a model. `w[i]` is expert i of a stack, with no copy."""

    def __init__(self, backend: Backend, selection: Selection, shape: tuple[int, ...]) -> None:
        placement = selection.placement
        super().__init__(backend, placement.tensor.name, shape)
        self._selection = selection
        self.type = placement.tensor.type.name
        self.path, self.reason = placement.path, placement.reason
        self.nbytes = placement.nbytes * len(selection.experts) // max(placement.tensor.experts, 1)
        self.span = (placement.part.rows, placement.part.cols)[2 - min(len(shape), 2) :]

    def __repr__(self) -> str:
        return f"<qpack.Weight {self.name!r} {self.type} {self.shape} {self.path} on {self.device}>"

    def __getitem__(self, expert: int) -> "Weight":
        if len(self.shape) < 3:
            raise UsageError(f"{self.name!r} is not a stack of experts; `rows` picks its rows")
        index = whole_number("an expert's index", expert)
        if not -self.shape[0] <= index < self.shape[0]:
            raise RangeError(f"{self.name!r} has {self.shape[0]} experts, so no number {index}")
        each = math.prod(self.shape[1:-2])
        experts = self._selection.experts[index % self.shape[0] * each :][:each]
        return Weight(self._backend, Selection(self._selection.placement, experts), self.shape[1:])

    def dequantize(self, dtype: object = None, *, rows: slice | None = None) -> Array:
        """The values, or a slice of a matrix's rows. A torch dtype gives a torch tensor."""
        self._check_usable()
        arrays, name = self._backend.arrays_for(dtype), _float_dtype(dtype)
        wanted, shape = self._selection.all_rows, self.shape
        if rows is not None:
            self._segments()
            if not isinstance(rows, slice) or rows.step not in (None, 1):
                raise UsageError(f"rows must be a slice with no step, not {rows!r}")
            wanted = wanted[rows]
            shape = (len(wanted), shape[1])
        if math.prod(shape) == 0:
            return arrays.empty(shape, name)
        placement = self._selection.placement
        return self._backend.dequantize(placement, wanted, arrays, name).reshape(shape)

    def rows(self, ids: Array, dtype: object = None) -> Array:
        """The rows that `ids` name, shaped `(*ids.shape, cols)`: an embedding lookup."""
        (selection,) = self._segments()
        arrays, name = (
            self._backend.arrays_for(ids if is_torch(ids) else dtype),
            _float_dtype(dtype),
        )
        ids = self._check_ids(ids, arrays)
        shape = (*ids.shape, self.shape[1])
        if math.prod(shape) == 0:
            return arrays.empty(shape, name)
        return self._backend.rows(selection, arrays, ids, name).reshape(shape)

    def raw_blocks(self) -> Array:
        """The GGUF's own bytes, shaped `(..., rows, row bytes)`; flat for an unknown type."""
        self._backend.check_open()
        tensor, arrays = self._selection.placement.tensor, self._backend.arrays_for(None)
        if not tensor.type.block_bytes:
            if self.shape != tensor.shape:
                raise QpackError(f"{self.reason}, so the experts of {self.name!r} cannot be found")
            return self._backend.raw_blocks(self._selection, arrays)
        shape = (*self.shape[:-1], tensor.row_bytes)
        if math.prod(shape) == 0:
            return arrays.empty(shape, "uint8")
        return self._backend.raw_blocks(self._selection, arrays).reshape(shape)

    @property
    def _fits_float16(self) -> bool:
        return self._backend.fits_float16(self._selection.placement)

    def _check_usable(self) -> None:
        self._backend.check_open()
        if self.path == "unsupported":
            raise QpackError(f"tensor {self.name!r} cannot be used: {self.reason}")

    def _segments(self) -> Sequence[Selection]:
        self._check_usable()
        if len(self.shape) != 2:
            advice = "; pick an expert with w[i]" if len(self.shape) > 2 else ""
            raise UsageError(f"{self.name!r} has shape {self.shape}, so it is no matrix{advice}")
        return (self._selection,)

    def _check_ids(self, ids: Array, arrays: Arrays) -> Array:
        """Ids on a GPU are not read back, which would stall it; a bad one gives a row of NaN."""
        if str(getattr(ids, "device", "cpu")) != "cpu":
            if not arrays.holds(ids):
                raise UsageError(f"ids is {describe(ids)}; it must be {arrays.description}")
            if dtype_name(ids.dtype) not in INDICES:
                raise UsageError(f"ids is {ids.dtype}; it must be int32 or int64")
            return ids
        try:
            host = np.asarray(ids)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"ids must be integers: {error}") from None
        if host.size and host.dtype.kind not in "iu":
            raise UsageError(f"ids must be integers, not {host.dtype}")
        if (outside := host[(host < 0) | (host >= self.shape[0])]).size:
            raise RangeError(f"{self.name!r} has {self.shape[0]} rows, so no row {outside[0]}")
        return arrays.from_numpy(host.astype(np.int64), "int64")


class RangeError(UsageError, IndexError):
    """An IndexError too, so that a loop over a stack's experts ends."""


class FusedWeight(Multiplier):
    """`weights` as one matrix, their rows in order. `splits` gives each one's rows."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = tuple(weights)
        self.splits = tuple(weight.shape[0] for weight in weights)
        self.nbytes = sum(weight.nbytes for weight in weights)
        name = " + ".join(weight.name for weight in weights)
        super().__init__(weights[0]._backend, name, (sum(self.splits), weights[0].shape[1]))
        self._selections = tuple(chain.from_iterable(weight._segments() for weight in weights))

    def __repr__(self) -> str:
        return f"<qpack.FusedWeight {self.name!r} {self.shape} on {self.device}>"

    def _segments(self) -> Sequence[Selection]:
        self._backend.check_open()
        return self._selections


def members_of(weight: Weight | FusedWeight) -> tuple[Weight, ...]:
    return weight.weights if isinstance(weight, FusedWeight) else (weight,)


def fuse(weights: Iterable[Weight]) -> FusedWeight:
    """Join matrices of one model that share an input, such as Q, K and V. Nothing is copied."""
    members = [] if isinstance(weights, Weight) else list(weights)
    if not members or not all(isinstance(weight, Weight) for weight in members):
        raise UsageError("fuse takes a list of one or more weights")
    first = members[0]
    for weight in members:
        weight._segments()
        if weight._backend is not first._backend:
            raise UsageError(f"{first.name!r} and {weight.name!r} are from different loads")
        if weight.shape[1] != first.shape[1]:
            raise UsageError(
                f"{first.name!r} has {first.shape[1]} columns, but {weight.name!r} has "
                f"{weight.shape[1]}; fused weights share their input"
            )
    return FusedWeight(members)


def _float_dtype(dtype: object) -> str:
    name = "float32" if dtype is None else dtype_name(dtype)
    if name not in FLOATS:
        raise UsageError(f"dtype is {name}; it must be float32, float16 or bfloat16")
    return name
