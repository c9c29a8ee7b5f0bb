"""Weight, a loaded tensor, and FusedWeight, several that are multiplied as one."""

import math
from collections.abc import Iterable, Sequence
from typing import NoReturn, Self

from qpack.format_spec.base.errors import QpackError, UsageError
from qpack.format_spec.base.sizes import whole_number
from .arrays import Array
from .backend import Backend, ExpertMatrices, Matrices, Selection
from .multiplier import Multiplier, RangeError, float_name


class _Loaded(Multiplier):
    _backend: Backend

    @property
    def device(self) -> str:
        """The device that holds the weights, such as "cuda:0" or "cpu"."""
        return self._backend.device

    def __deepcopy__(self, _: object = None) -> Self:
        """Weights never change, so copies share them."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise QpackError(f"{self.name!r} cannot be pickled; load its file again instead")


class Weight(_Loaded):
    """One tensor of a model. For expert weights, `w[i]` is expert i, with no copy.

    It has a `name`, a ggml `type`, a `shape` of `([experts,] rows, cols)`, and its `nbytes` on the
    device. `path` says how it was loaded, and `reason` why. `span` and `experts` are the ranges of
    rows and columns, and of experts, that it holds, which matters for a shard.
    """

    def __init__(self, backend: Backend, selection: Selection, shape: tuple[int, ...]) -> None:
        placement = selection.placement
        super().__init__(placement.tensor.name, shape)
        self._backend = backend
        self._selection = selection
        self.type = placement.tensor.type.name
        self.path = placement.path
        self.reason = placement.reason
        self.nbytes = placement.nbytes * len(selection.experts) // max(placement.tensor.experts, 1)
        self.span = (placement.part.rows, placement.part.cols)[2 - min(len(shape), 2) :]
        is_cut = len(placement.tensor.shape) == len(shape) == 3
        self.experts = placement.part.experts if is_cut else range(math.prod(shape[:-2]))

    def __repr__(self) -> str:
        return f"<qpack.Weight {self.name!r} {self.type} {self.shape} {self.path} on {self.device}>"

    def __getitem__(self, expert: int) -> "Weight":
        if len(self.shape) < 3:
            raise UsageError(f"{self.name!r} is not a tensor of experts; `rows` picks its rows")
        index = whole_number("an expert's index", expert)
        if not -self.shape[0] <= index < self.shape[0]:
            raise RangeError(f"{self.name!r} has {self.shape[0]} experts, so no number {index}")
        each = math.prod(self.shape[1:-2])
        experts = self._selection.experts[index % self.shape[0] * each :][:each]
        return Weight(self._backend, Selection(self._selection.placement, experts), self.shape[1:])

    def dequantize(self, dtype: object = None, *, rows: slice | None = None) -> Array:
        """Dequantize the tensor, or a slice of a matrix's rows, to `dtype` (float32 by default).

        A torch dtype gives a torch tensor.
        """
        self._check_usable(as_matrix=rows is not None)
        arrays = self._backend.arrays_for(dtype)
        name = float_name(dtype)
        wanted = range(len(self._selection.all_rows))
        shape = self.shape
        if rows is not None:
            wanted = wanted[_row_slice(rows)]
            shape = (len(wanted), shape[1])
        if math.prod(shape) == 0:
            return arrays.empty(shape, name)
        matrices = self._backend.matrices([self._selection], exact=True)
        return matrices.dequantize(arrays, wanted, name).reshape(shape)

    def rows(self, ids: Array, dtype: object = None) -> Array:
        """An embedding lookup: the rows that `ids` name, shaped `(*ids.shape, cols)`, in `dtype`.

        An id out of range raises, unless the ids are on the GPU, where it gives a row of NaN.
        """
        return self._look_up(ids, dtype)

    def raw_blocks(self) -> Array:
        """The original GGUF blocks, shaped `(..., rows, row bytes)`; flat for an unknown type."""
        tensor = self._selection.placement.tensor
        arrays = self._backend.arrays_for(None)
        if not tensor.type.block_bytes:
            if self.shape != tensor.shape:
                raise QpackError(f"{self.reason}, so the experts of {self.name!r} cannot be found")
            return self._backend.raw_blocks(self._selection, arrays)
        shape = (*self.shape[:-1], tensor.row_bytes)
        if math.prod(shape) == 0:
            return arrays.empty(shape, "uint8")
        return self._backend.raw_blocks(self._selection, arrays).reshape(shape)

    def _check_usable(self, as_matrix: bool = True) -> None:
        self._backend.check_open()
        if self.path == "unsupported":
            raise QpackError(f"tensor {self.name!r} cannot be used: {self.reason}")
        if as_matrix and len(self.shape) != 2:
            self._refuse_as_matrix()

    def _prepare(self) -> Matrices:
        self._check_usable()
        return self._backend.matrices([self._selection])

    def _prepare_experts(self) -> ExpertMatrices:
        self._check_usable(as_matrix=False)
        return self._backend.experts([self._selection])


class FusedWeight(_Loaded):
    """The result of `fuse`: `weights` concatenated by rows. `splits` has their row counts."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = tuple(weights)
        self._backend = weights[0]._backend
        self.splits = tuple(weight.shape[-2] for weight in weights)
        self.nbytes = sum(weight.nbytes for weight in weights)
        name = " + ".join(weight.name for weight in weights)
        super().__init__(name, (*weights[0].shape[:-2], sum(self.splits), weights[0].shape[-1]))

    def __repr__(self) -> str:
        return f"<qpack.FusedWeight {self.name!r} {self.shape} on {self.device}>"

    def _prepare(self) -> Matrices:
        self._backend.check_open()
        return self._backend.matrices([weight._selection for weight in self.weights])

    def _prepare_experts(self) -> ExpertMatrices:
        self._backend.check_open()
        return self._backend.experts([weight._selection for weight in self.weights])


def _row_slice(rows: object) -> slice:
    if isinstance(rows, slice):
        start, stop, step = (
            None if part is None else whole_number(f"each part of rows={rows!r}", part)
            for part in (rows.start, rows.stop, rows.step)
        )
        if step in (None, 1):
            return slice(start, stop)
    raise UsageError(f"rows must be a slice with no step, not {rows!r}")


def members_of(weight: Weight | FusedWeight) -> tuple[Weight, ...]:
    return weight.weights if isinstance(weight, FusedWeight) else (weight,)


def fuse(weights: Iterable[Weight]) -> FusedWeight:
    """Fuse matrices, or expert weights, that share an input, such as Q, K and V. Copies nothing."""
    members = list(weights) if isinstance(weights, Iterable) else []
    if not members or not all(isinstance(weight, Weight) for weight in members):
        raise UsageError("fuse takes a list of one or more weights")
    first = members[0]
    for weight in members:
        weight._check_usable(as_matrix=not len(weight.shape) == len(first.shape) == 3)
        if weight._backend is not first._backend:
            raise UsageError(f"{first.name!r} and {weight.name!r} are from different loads")
        if weight.shape[-1] != first.shape[-1]:
            raise UsageError(
                f"{first.name!r} has {first.shape[-1]} columns, but {weight.name!r} has "
                f"{weight.shape[-1]}; fused weights share their input"
            )
        if weight.experts != first.experts:
            raise UsageError(f"{first.name!r} and {weight.name!r} hold different experts")
    return FusedWeight(members)


def fuse_as(weights: Sequence[Weight], dimensions: int) -> FusedWeight:
    """Fuse the weights, after adding or dropping leading dimensions of size one as needed."""
    members = []
    for weight in weights:
        shape = ((1,) * dimensions + weight.shape)[-dimensions:]
        is_right = weight.shape == shape
        members.append(weight if is_right else Weight(weight._backend, weight._selection, shape))
    return fuse(members)
