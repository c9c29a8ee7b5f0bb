"""`Adapter`: what a LoRA adds to each of a model's matrices, whichever format it came in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qpack.format_spec.base.errors import FormatError, printable
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.layouts.types import record_of
from qpack.loaders.models.architectures.hparams import Hparams
from qpack.loaders.models.header import Header
from qpack.loaders.models.tensor_map import match_tensors, scale_of
from qpack.loaders.operators.base import Floats

EMBEDDING = "token_embd.weight"
# An adapter has this name for the output layer even if the model ties that to the embedding.
OUTPUT = "output.weight"
# A matrix of one row, which models store as a vector.
_SHARED_EXPERT_GATE = ".ffn_gate_inp_shexp.weight"
_MATRIX_KINDS = ("matrix", "table", "router", "experts", "heads")


class AdapterError(FormatError):
    """qpack cannot apply this adapter. The arguments are its path and the reason."""

    def __str__(self) -> str:
        path, reason = self.args
        return printable(f"cannot apply the adapter {path}: {reason}")


class Factors(NamedTuple):
    """A matrix gains b @ a. They are shaped [expert, rank, column] and [expert, row, rank].

    An ordinary matrix counts as one expert. The adapter's scale is already in `b`.
    """

    a: Floats
    b: Floats

    @property
    def rank(self) -> int:
        return len(self.a[0])


class Shape(NamedTuple):
    experts: int
    rows: int
    cols: int


class Piece(NamedTuple):
    """Factors for only some rows of a matrix, or for only some of its experts."""

    factors: Factors
    first_row: int = 0
    first_expert: int = 0


@dataclass(frozen=True)
class Adapter:
    """`factors` go by the GGUF names of the model's tensors. Rows are looked up in `tables`."""

    path: str
    factors: dict[str, Factors]
    tables: frozenset[str]


class BaseModel:
    """The matrices that an adapter may change, with their `shapes`."""

    def __init__(self, hparams: Hparams) -> None:
        self.hparams = hparams
        self.sources = match_tensors(hparams)
        tensors = self.header.tensors
        self.shapes: dict[str, Shape] = {}
        tables = set()
        for source in self.sources.values():
            for name in source.tensors:
                if source.kind in _MATRIX_KINDS or name.endswith(_SHARED_EXPERT_GATE):
                    self.shapes[name] = Shape(*(1, 1, *tensors[name].shape)[-3:])
                if source.kind == "table":
                    tables.add(name)
        self.tables = frozenset(tables)
        self.is_tied = OUTPUT not in self.shapes
        self.shapes.setdefault(OUTPUT, self.shapes[EMBEDDING])

    @property
    def header(self) -> Header:
        return self.hparams.header

    def adapter(self, path: str, factors: dict[str, Factors]) -> Adapter:
        """Refuses factors that no format may hold."""
        if not factors:
            raise AdapterError(path, "it has no LoRA matrices for this model")
        parameters = {name for source in self.sources.values() for name in source.tensors}
        for name, (a, b) in factors.items():
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise AdapterError(path, f"its matrices for {name!r} are not all finite")
            # A scale that was trained multiplies the adapter's product too, and a type's does not.
            if scale_of(name) in parameters and self._has_tensor_scale(name):
                raise AdapterError(path, f"the model's {scale_of(name)!r} mixes two scales")
        return Adapter(path, factors, self.tables)

    def _has_tensor_scale(self, name: str) -> bool:
        return record_of(self.header.tensors[name].type.name).has_tensor_scale


def joined(shape: Shape, pieces: Sequence[Piece], rank_multiple: int = 1) -> Factors:
    """Factors whose product is the sum of the pieces'. Each gets ranks of its own in them."""
    used = np.zeros(shape.experts, np.int64)
    places = []
    for factors, first_row, first_expert in pieces:
        experts = slice(first_expert, first_expert + len(factors.a))
        first_rank = used[experts].max()
        used[experts] = first_rank + factors.rank
        rows = slice(first_row, first_row + factors.b.shape[1])
        places.append((experts, rows, slice(first_rank, first_rank + factors.rank)))
    rank = round_up(int(used.max()), rank_multiple)
    a = np.zeros((shape.experts, rank, shape.cols), np.float32)
    b = np.zeros((shape.experts, shape.rows, rank), np.float32)
    for piece, (experts, rows, ranks) in zip(pieces, places, strict=True):
        a[experts, ranks] = piece.factors.a
        b[experts, rows, ranks] = piece.factors.b
    return Factors(a, b)
