"""A loaded file: its weights by name, its metadata, and the report of the load."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from qpack.format_spec.base.errors import UsageError
from .backend import Backend, Selection
from .placement import Placement
from .report import Report
from .weight import Weight


class MissingTensorError(UsageError, KeyError):
    """Also a KeyError, which is what a Mapping must raise."""

    def __str__(self) -> str:
        return str(self.args[0])


class Model(Mapping[str, Weight]):
    """The result of `load`: a mapping from tensor names to weights.

    It also has the GGUF's `metadata`, and a `report` to print. The weights stay usable until
    `close` or the end of a `with` block, even if this object is garbage-collected.
    """

    def __init__(
        self,
        backend: Backend,
        placements: Sequence[Placement],
        metadata: Mapping[str, Any],
        report: Report,
    ) -> None:
        self._backend = backend
        self.metadata = metadata
        self.report = report
        self._weights: dict[str, Weight] = {}
        for placement in placements:
            tensor = placement.tensor
            all_experts = Selection(placement, range(tensor.experts))
            self._weights[tensor.name] = Weight(backend, all_experts, tensor.shape)

    @property
    def device(self) -> str:
        """The device that holds the weights, such as "cuda:0" or "cpu"."""
        return self._backend.device

    def __getitem__(self, name: str) -> Weight:
        if not isinstance(name, str) or name not in self._weights:
            raise MissingTensorError(f"no tensor {name!r} was loaded from {self.report.file!r}")
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"<qpack.Model {self.report.file!r}: {len(self)} tensors on {self.device}>"

    def close(self) -> None:
        """Free the weights, once the calls that are queued have finished. Later calls raise."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
