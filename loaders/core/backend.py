"""What a weight asks of its device. Arguments arrive checked and not empty, in any strides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from qpack.format_spec.base.errors import QpackError
from qpack.format_spec.store import Store
from .arrays import Array, Arrays, ArraysFor, is_torch
from .placement import Cpu, Gpu, Placement


@dataclass(frozen=True, eq=False)
class Selection:
    """Some experts of a tensor. One that is not a stack has a single expert."""

    placement: Placement
    experts: range

    @property
    def all_rows(self) -> range:
        rows = self.placement.tensor.rows
        return range(self.experts.start * rows, self.experts.stop * rows)


class Storage(msgspec.Struct, frozen=True, array_like=True):
    """How some bytes hold a matrix, in a `Placement.format`, and which processor multiplies it.

    With `stacked`, they hold so many matrices. If the layout spreads an expert over its whole
    stack, they are the bytes of all its `experts`, and those that are meant start at `expert`.
    """

    format: str
    rows: int
    cols: int
    nbytes: int
    processor: Gpu | Cpu
    fits_float16: bool = False
    expert: int = 0
    experts: int = 1
    stacked: int | None = None


@dataclass(frozen=True)
class Routing:
    """`ids` name `k` of `total` experts for each token. A stack holds some, from `first` on.

    An expert that another rank holds gives zeros. Any `gate` is applied, and then any `factors`,
    which are shaped as the ids are.
    """

    ids: Array
    first: int
    total: int
    gate: str | None = None
    factors: Array = None


@dataclass(frozen=True)
class Fused:
    """A matmul's prologue and epilogue. The RMSNorm's weights and `residual` have x's dtype."""

    norm: Array = None
    epsilon: float = 0.0
    gate: str | None = None
    residual: Array = None


class Matrices(ABC):
    """Matrices that share an input, their rows in order, ready for use."""

    def __init__(self, arrays_for: ArraysFor) -> None:
        self.arrays_for = arrays_for

    @abstractmethod
    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None: ...

    def fusable(self, dtype: str, batch: int, normed: bool, gate: str | None) -> set[str]:
        """Which of "norm", "gate" and "residual" `fused_matmul` takes, of those asked for here."""
        return set()

    def fused_matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, fused: Fused) -> None:
        """A matmul with the steps that `fusable` allows, into a new `out`."""
        raise NotImplementedError

    @abstractmethod
    def argmax(self, arrays: Arrays, x: Array) -> Array: ...

    @abstractmethod
    def topk(self, arrays: Arrays, x: Array, k: int) -> tuple[Array, Array]: ...

    @abstractmethod
    def rows(self, arrays: Arrays, ids: Array, dtype: str) -> Array:
        """Look up rows of the embedding, which is the first of the matrices."""

    @abstractmethod
    def dequantize(self, arrays: Arrays, rows: range, dtype: str) -> Array: ...


class ExpertMatrices(ABC):
    """ExpertMatrices of experts that share an input, each expert's rows in order, ready for use."""

    takes_gate = False

    def __init__(self, arrays_for: ArraysFor) -> None:
        self.arrays_for = arrays_for

    @abstractmethod
    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        """`x` has a row for each token, or for each id."""

    @abstractmethod
    def expert(self, index: int) -> Matrices: ...


# Matrices by their addresses.
Placed: TypeAlias = Sequence[tuple[int, Storage]]
# Raises once addresses are no longer the weights'. Its result keeps host memory alive.
Hold: TypeAlias = Callable[[], object]


class Binder(ABC):
    """A processor's way to multiply weights that lie at some addresses, whoever put them there."""

    @abstractmethod
    def arrays(self, torch: bool) -> Arrays: ...

    @abstractmethod
    def matrices(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> Matrices: ...

    @abstractmethod
    def experts(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> ExpertMatrices: ...


class Backend(ABC):
    """The loaded tensors of one model. `device` is where its arrays live, as torch names it."""

    def __init__(self, store: Store, device: str, binder: Binder) -> None:
        self.store, self.device, self._binder = store, device, binder
        self.closed = False
        self._arrays: dict[type, Arrays] = {}
        self._libraries: dict[bool, Arrays] = {}
        self._lent: dict[tuple[str, range, bool], tuple[Array, Storage]] = {}

    def __deepcopy__(self, _: object) -> Self:
        """Weights never change, so copies of a model share them."""
        return self

    def close(self) -> None:
        self.closed = True
        for tensor, _ in self._lent.values():
            # Modules hold this very tensor. Its new shape tells the operators why it is empty.
            tensor.data = tensor.new_empty((0, 0))
            tensor.__dict__.clear()
        for held in (self._arrays, self._libraries, self._lent):
            held.clear()
        self.store.close()

    def check_open(self) -> None:
        if self.closed:
            raise QpackError(f"the model from {self.store.path} is closed")

    def arrays_for(self, example: object) -> Arrays:
        """torch's if `example` is its tensor or dtype, and the device's own if not."""
        if (arrays := self._arrays.get(type(example))) is None:
            self.check_open()
            if (torch := is_torch(example)) not in self._libraries:
                self._libraries[torch] = self._binder.arrays(torch)
            arrays = self._arrays[type(example)] = self._libraries[torch]
        return arrays

    def lend(self, selection: Selection, arrays: Arrays, is_stack: bool) -> tuple[Array, Storage]:
        """A weight's bytes as a torch tensor, the same one each time, which `close` empties."""
        key = (selection.placement.tensor.name, selection.experts, is_stack)
        if key not in self._lent:
            tensor, storage = self._as_tensor(selection, arrays)
            self._lent[key] = tensor, storage if is_stack else replace(storage, stacked=None)
        return self._lent[key]

    @abstractmethod
    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]: ...

    @abstractmethod
    def matrices(self, selections: Sequence[Selection], exact: bool = False) -> Matrices:
        """`exact` asks for the file's own values, even where the device holds rounded ones."""

    @abstractmethod
    def experts(self, selections: Sequence[Selection]) -> ExpertMatrices: ...

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        """Read the original GGUF blocks."""
        part, rows = selection.placement.part, selection.all_rows
        if not part.source.type.block_bytes:
            blocks = self.store.read_source(part.source, range(part.source.nbytes))
        else:
            blocks = np.empty((len(rows), part.tensor.row_bytes), np.uint8)
            for group in part.groups(self.store, rows if blocks.size else range(0)):
                blocks[group.start - rows.start :][: len(group)] = part.read(self.store, group)
        return arrays.from_numpy(blocks, "uint8")
