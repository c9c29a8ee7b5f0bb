"""Runs the engine's operators on a GPU. A step of a few tokens is replayed as one CUDA graph."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.sizes import round_up
from qpack.loaders.core.model import Model
from qpack.loaders.operators.backend import OperatorBackend
from qpack.loaders.operators.base import CACHE_LINE, Operator, Program
from .backend import GpuBackend
from .dispatch import Dispatcher
from .runtime.memory import GpuMemory

# A longer step's kernels take longer than their launches, and its shape seldom comes again.
_MOST_GRAPH_TOKENS = 64


class _Inputs:
    """Arrays that the host fills, which lie side by side on the GPU so that one copy sends all."""

    def __init__(self, memory: GpuMemory, arrays: Sequence[NDArray[np.generic]]) -> None:
        sizes = (round_up(array.nbytes, CACHE_LINE) for array in arrays)
        *offsets, nbytes = accumulate(sizes, initial=0)
        self._bytes = np.zeros(nbytes, np.uint8)
        self._block = memory.empty_block(nbytes, "a step's inputs")
        self._copies = []
        for array, offset in zip(arrays, offsets, strict=True):
            memory.place(array, self._block, offset)
            self._copies.append((np.ndarray(array.shape, array.dtype, self._bytes, offset), array))

    def send(self) -> None:
        for target, source in self._copies:
            target[...] = source
        if self._copies:
            self._block.write(self._bytes)


class _GpuProgram:
    """Its first run compiles, self-tests and allocates, so only a later one can be captured."""

    def __init__(
        self, backend: "GpuOperators", operators: Sequence[Operator], inputs: _Inputs, tokens: int
    ) -> None:
        self._backend = backend
        self._operators = operators
        self._inputs = inputs
        self._may_capture = tokens <= _MOST_GRAPH_TOKENS
        # The benchmark's switches at the last run that was not captured.
        self._ran_without: frozenset[str] | None = None
        self._launch_graph: Callable[[], None] | None = None
        self._workspace_moves = 0

    def run(self) -> None:
        backend = self._backend
        with backend.memory.using() as stream:
            backend.weights.check_open()
            try:
                self._inputs.send()
                may_capture = self._may_capture and not backend.dispatcher.fallbacks
                if may_capture and self._ran_without == stream.device.switched_off:
                    self._current_graph()()
                else:
                    self._launch_graph = None
                    self._queue_operators()
                    self._ran_without = stream.device.switched_off
            finally:
                # Closing the weights then waits for this work.
                stream.device.leave(None, None, stream.handle)

    def _current_graph(self) -> Callable[[], None]:
        backend = self._backend
        moves = backend.dispatcher.workspace.moves
        if self._launch_graph is None or self._workspace_moves != moves:
            stream = backend.memory.stream
            self._launch_graph = stream.device.capture(stream.handle, self._queue_operators)
            self._workspace_moves = moves
            backend.has_graph = True
        return self._launch_graph

    def _queue_operators(self) -> None:
        for operator in self._operators:
            self._backend.dispatcher.queue(operator)


class GpuOperators(OperatorBackend):
    """For a model that is on a GPU, whose sequences have at most `context` tokens."""

    memory: GpuMemory

    def __init__(self, model: Model, dtype: str, context: int) -> None:
        assert isinstance(model._backend, GpuBackend)
        self.weights = model._backend
        self.dtype = dtype
        self.memory = GpuMemory(self.weights.gpu)
        self.dispatcher = Dispatcher(self.memory, self.weights.arch, context)

    @property
    def looks_ahead(self) -> bool:
        return "lookahead" not in self.weights.gpu.switched_off

    def prepare(
        self, operators: Sequence[Operator], tokens: int, inputs: Sequence[NDArray[np.generic]] = ()
    ) -> Program:
        return _GpuProgram(self, operators, _Inputs(self.memory, inputs), tokens)

    def close(self) -> None:
        self.memory.close()
