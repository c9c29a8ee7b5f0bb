"""An adapter's factors as unquantized weights, fused as the engine fuses the model's matrices."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.errors import os_errors
from qpack.format_spec.layouts.ggml_types import FLOAT_DTYPES
from qpack.loaders.core.weight import FusedWeight, Weight, fuse_as
from qpack.loaders.load import LoadOptions, for_side_file, load
from qpack.loaders.operators.activations import Gate
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.batch import SCALED_FLOAT16
from qpack.loaders.operators.number_formats import encoded
from .adapter import Adapter, AdapterError, Piece, Shape, joined

# Zeros pad a rank to whole vectors of the CPU's, and to aligned rows on a GPU.
_RANK_MULTIPLE = 16
_LARGEST_GATED_RUN = 32
_GGML_TYPES = {dtype: gguf.GGMLQuantizationType[name] for name, dtype in FLOAT_DTYPES.items()}


class AdaptedWeight(FusedWeight):
    """Matrices of the model's, to whose product an adapter adds second(first(x)).

    `parts` has "first" and "second". Of an embedding, the first is a table too. Experts whose gate
    only a matmul can apply also have an "identity" matrix.
    """

    def __init__(self, weights: Sequence[Weight], parts: dict[str, FusedWeight]) -> None:
        super().__init__(weights)
        self.parts = parts


class AdapterWeights:
    """The engine first asks for all its matrices, and then calls `load`.

    Until then the adapter's weights have only shapes, which is all that a dry run needs. They are
    as precise as the KV cache: float32 for "exact" activations, and otherwise 16 bits.
    """

    def __init__(self, adapter: Adapter, cache_dtype: str, expert_gate: Gate | None) -> None:
        self._path = adapter.path
        self._tables = adapter.tables
        self._factors = adapter.factors
        self._unplaced = set(adapter.factors)
        self._dtype = "float16" if cache_dtype == SCALED_FLOAT16 else cache_dtype
        self._expert_gate = expert_gate
        self._unloaded: list[tuple[AdaptedWeight, str, NDArray[Any]]] = []
        self._opened = ExitStack()
        self.nbytes = 0

    def adapted(self, weight: FusedWeight, names: Sequence[str]) -> FusedWeight:
        """`weight` with the adapter's factors for its tensors, `names`, if there are any."""
        pieces = []
        first_row = 0
        for name, rows in zip(names, weight.splits, strict=True):
            if name in self._factors:
                pieces.append(Piece(self._factors[name], first_row))
                self._unplaced.discard(name)
            first_row += rows
        if not pieces:
            return weight
        adapted = AdaptedWeight(weight.weights, {})
        member = weight.weights[0]
        for role, values in self._parts(weight, pieces, names[0] in self._tables):
            unloaded = Weight(member._backend, member._selection, values.shape)
            adapted.parts[role] = FusedWeight([unloaded])
            # A value that float16 cannot hold makes the logits not finite, which is reported.
            with np.errstate(over="ignore"):
                stored = encoded(values, self._dtype)
            self._unloaded.append((adapted, role, stored))
            self.nbytes += stored.nbytes
        return adapted

    def merged(self, name: str, values: Floats) -> Floats:
        """The flat values of a small matrix, which operators take as a copy, with the adapter's."""
        if name not in self._factors:
            return values
        self._unplaced.discard(name)
        a, b = self._factors[name]
        return values + (b @ a).ravel()

    def load(self, device: object, options: LoadOptions) -> None:
        """`options` are those of the model's load. The adapter is never offloaded."""
        if self._unplaced:
            raise AdapterError(self._path, f"qpack cannot adapt {min(self._unplaced)!r}")
        # Backends load only from files. This one is deleted while it is open, so that nothing is
        # left if the process is killed. Windows allows that only once it is closed.
        with os_errors("write a temporary copy of the adapter"):
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._opened.callback(folder.cleanup)
        with folder:
            path = Path(folder.name, "adapter.gguf")
            self._write(path)
            model = load(path, device, **for_side_file(options))
            self._opened.callback(model.close)
        for index, (weight, role, values) in enumerate(self._unloaded):
            weight.parts[role] = fuse_as([model[f"{role}.{index}"]], values.ndim)
        self._unloaded.clear()
        del self._factors

    def close(self) -> None:
        self._opened.close()

    def _parts(
        self, weight: FusedWeight, pieces: list[Piece], is_table: bool
    ) -> Iterator[tuple[str, Floats]]:
        """One product gives the ranks of all fused matrices, so the second is block diagonal."""
        shape = Shape(*(1, *weight.shape)[-3:])
        a, b = joined(shape, pieces, _RANK_MULTIPLE)
        if is_table:
            a, b = b, a.mT
        has_experts = len(weight.shape) == 3
        yield "first", a if has_experts else a[0]
        yield "second", b if has_experts else b[0]
        if has_experts and self._expert_gate == "swiglu_oai":
            run = math.gcd(shape.rows // 2, _LARGEST_GATED_RUN)
            yield "identity", np.eye(2 * run, dtype=np.float32)

    def _write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, "lora")
        for index, (_, role, values) in enumerate(self._unloaded):
            writer.add_tensor(f"{role}.{index}", values, raw_dtype=_GGML_TYPES[self._dtype])
        with os_errors(f"write a temporary copy of the adapter to {path.parent}"):
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
