"""The engine as a `Runner`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from qpack.loaders.cpu.program import CpuOperators
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.engine.output_layer import OutputLayer, output_tensors
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.config import warn_of_ignored_keys
from qpack.loaders.operators.base import Floats
from .failures import not_finite
from .model_file import ModelFile
from .text_generator import Request
from .token_loop import TokenLoop


class EngineRunner:
    dtype = "float32"
    replays_graph = False

    def __init__(self, file: ModelFile, context: int, keep_cache: bool, **options: Any) -> None:
        warn_of_ignored_keys(file.facts)
        self._file = file
        self._options = options | {"source": file.source}
        self.engine = Engine(file.header, file.config, context, **self._options)
        self.weights = self.engine.weights
        self._loop = TokenLoop(self.engine, keep_cache)

    def generate(self, request: Request) -> Iterator[int]:
        return self._loop.generate(request)

    def hidden_states(self, ids: list[int], wanted: int) -> Floats:
        return self.engine.hidden_states([Feed(self.engine.new_sequence(), ids, wanted)])

    def logits(self, hidden: Floats) -> Floats:
        logits = self.engine.output_layer.logits(hidden)
        if not np.isfinite(logits).all():
            raise not_finite(self.weights)
        return logits

    def load_output_layer(self, cleanup: ExitStack) -> Callable[[Floats], Floats]:
        config = self._file.config
        options = self._options | {"progress": None}
        names = output_tensors(config)
        tensors = Tensors.load(self._file.header, names, config.norm_epsilon, **options)
        cleanup.callback(tensors.model.close)
        return OutputLayer(config, tensors, CpuOperators(tensors.model)).logits

    def close(self) -> None:
        self.engine.close()
        self._loop.forget()
