"""The interface between weights and the device that holds them.

Arguments arrive already validated and are never empty, but may have any strides.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from qpack.format_spec.base.errors import QpackError
from qpack.format_spec.store import Store
from .arrays import Array, Arrays, ArraysFor, is_torch
from .file_table import FileTable
from .placement import Cpu, Gpu, Placement


@dataclass(frozen=True, eq=False)
class Selection:
    """A range of a tensor's experts. An ordinary tensor counts as having one expert."""

    placement: Placement
    experts: range

    @property
    def all_rows(self) -> range:
        rows = self.placement.tensor.rows
        return range(self.experts.start * rows, self.experts.stop * rows)


class Storage(msgspec.Struct, frozen=True, array_like=True):
    """Describes the bytes of a matrix: their `Placement.format`, and the processor that reads them.

    For expert weights, `stacked` is the number of matrices. If the layout does not keep each expert
    contiguous, the bytes cover all `experts` of the tensor, and the selected ones start at index
    `expert`.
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
    """MoE routing: `ids` holds the `k` experts, out of `total`, that each token goes to.

    This rank holds the experts from `first` on, and one that another rank holds gives zeros. Any
    `gate` (the activation of a gated MLP, such as "silu") is applied first, and then any `factors`
    (the router's weights, shaped like `ids`).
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


class RoutingRule(NamedTuple):
    """How a router picks `chosen` experts, and weighs them.

    Scores are the softmax or the sigmoid of the logits. The best experts are taken from the best
    `groups_used` of `groups`. Their scores, divided by their sum if it `normalizes`, times `scale`,
    are their weights.
    """

    chosen: int
    is_sigmoid: bool = False
    normalizes: bool = True
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1


class Matrices(ABC):
    """Matrices that share an input, which a backend multiplies as if concatenated by rows."""

    def __init__(self, arrays_for: ArraysFor) -> None:
        self.arrays_for = arrays_for

    @abstractmethod
    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None: ...

    def fusable(self, dtype: str, batch: int, normed: bool, gate: str | None) -> set[str]:
        """Which of "norm", "gate" and "residual" `fused_matmul` can fuse for such a call."""
        return set()

    def fused_matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, fused: Fused) -> None:
        """A matmul with the prologue and epilogue that `fusable` allows. `out` is a new array."""
        raise NotImplementedError

    def router_logits(self, arrays: Arrays, x: Array, bias: Array) -> Array:
        """The product in float32, or None if no one kernel gives it."""
        return None

    def choose_experts(
        self, arrays: Arrays, rule: RoutingRule, logits: Array, correction: Array, scales: Array
    ) -> tuple[Array, Array, Array] | None:
        """All scores, and the chosen experts' weights and ids. None if there is no kernel for it.

        `correction` is added to the scores only to rank them, and `scales` multiply the weights.
        """
        return None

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
    """Like `Matrices`, for expert weights: each expert's rows are concatenated in order."""

    takes_gate = False

    def __init__(self, arrays_for: ArraysFor) -> None:
        self.arrays_for = arrays_for

    @abstractmethod
    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        """Multiply by the routed experts. `x` has a row for each token, or for each expert id."""

    @abstractmethod
    def expert(self, index: int) -> Matrices: ...


# The address and the description of each matrix.
Placed: TypeAlias = Sequence[tuple[int, Storage]]
# Raises once the weights have been freed. Holding its result keeps their host memory alive.
Hold: TypeAlias = Callable[[], object]


class Binder(ABC):
    """Binds weights at given addresses to one processor's kernels, whoever owns the memory."""

    @abstractmethod
    def arrays(self, torch: bool) -> Arrays: ...

    @abstractmethod
    def matrices(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> Matrices: ...

    @abstractmethod
    def experts(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> ExpertMatrices: ...


class Backend(ABC):
    """The loaded tensors of one model. `device` is where its arrays live, as torch names it."""

    def __init__(self, store: Store, device: str, binder: Binder) -> None:
        self.store = store
        self.device = device
        self._binder = binder
        self.closed = False
        self._arrays: dict[type, Arrays] = {}
        self._libraries: dict[bool, Arrays] = {}
        self._lent: dict[tuple[str, range, bool], tuple[Array, Storage]] = {}
        self._tables: dict[str, FileTable] = {}

    def __deepcopy__(self, _: object) -> Self:
        """Weights never change, so copies of a model share them."""
        return self

    def close(self) -> None:
        self.closed = True
        for tensor, _ in self._lent.values():
            # torch modules hold this same tensor object, so it is emptied in place. The shape (0,
            # 0) tells the operators that the model was closed.
            tensor.data = tensor.new_empty((0, 0))
            tensor.__dict__.clear()
        for held in (self._arrays, self._libraries, self._lent):
            held.clear()
        self.store.close()

    def check_open(self) -> None:
        if self.closed:
            raise QpackError(f"the model from {self.store.path} is closed")

    def arrays_for(self, example: object) -> Arrays:
        """torch's Arrays if `example` is a torch tensor or dtype; otherwise CuPy's or NumPy's."""
        if (arrays := self._arrays.get(type(example))) is None:
            self.check_open()
            torch = is_torch(example)
            if torch not in self._libraries:
                self._libraries[torch] = self._binder.arrays(torch)
            arrays = self._arrays[type(example)] = self._libraries[torch]
        return arrays

    def file_table(self, placement: Placement) -> FileTable:
        self.check_open()
        tensor = placement.part.source
        if tensor.name not in self._tables:
            self._tables[tensor.name] = FileTable(self.store, tensor)
        return self._tables[tensor.name]

    def lend(
        self, selection: Selection, arrays: Arrays, has_experts: bool
    ) -> tuple[Array, Storage]:
        """A weight's bytes as a torch tensor, the same one on each call. `close` empties it."""
        key = (selection.placement.tensor.name, selection.experts, has_experts)
        if key not in self._lent:
            tensor, storage = self._as_tensor(selection, arrays)
            if not has_experts:
                storage = replace(storage, stacked=None)
            self._lent[key] = (tensor, storage)
        return self._lent[key]

    @abstractmethod
    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]: ...

    @abstractmethod
    def matrices(self, selections: Sequence[Selection], exact: bool = False) -> Matrices:
        """Prepare matrices for use. `exact` asks for the file's values, not any rounded copy."""

    @abstractmethod
    def experts(self, selections: Sequence[Selection]) -> ExpertMatrices: ...

    def hit_rate(self) -> float | None:
        """The share of decoding's experts that were in the expert cache, if one was used."""
        return None

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        """Read the original GGUF blocks."""
        part = selection.placement.part
        rows = selection.all_rows
        if selection.placement.is_table:
            blocks = self.file_table(selection.placement).read(np.arange(len(rows)))
        elif not part.source.type.block_bytes:
            blocks = self.store.read_source(part.source, range(part.source.nbytes))
        else:
            blocks = np.empty((len(rows), part.tensor.row_bytes), np.uint8)
            for group in part.groups(self.store, rows if blocks.size else range(0)):
                blocks[group.start - rows.start :][: len(group)] = part.read(self.store, group)
        return arrays.from_numpy(blocks, "uint8")
