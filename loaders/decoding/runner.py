"""`Runner`: a loaded model that turns token ids into more of them, with no tokenizer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from qpack.format_spec.base.errors import DeviceError, FallbackWarning, notify, option, warn
from qpack.loaders.core.model import Model
from qpack.loaders.core.multiplier import float_name
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.engine.output_layer import OutputLayer, output_tensors
from qpack.loaders.engine.processors import backend_for
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.install import list_cards
from qpack.loaders.models.unsupported_keys import warn_of_ignored_keys
from qpack.loaders.operators.base import Floats
from .model_file import ModelFile
from .request import Request
from .scheduling.scheduler import Scheduler
from .scheduling.token_stream import TokenStream


class Runner:
    """Any thread may use it. `options` are those of `qpack.load`.

    `dtype` is that of its activations. `Scheduler` explains the other arguments.
    """

    def __init__(
        self,
        file: ModelFile,
        device: object,
        context: int,
        keep_cache: bool = False,
        dtype: object = None,
        parallel: int = 1,
        cache_bytes: int = 0,
        **options: Any,
    ) -> None:
        device = resolve_device(device)
        asked = None if dtype in (None, "auto") else float_name(dtype)
        if device == "cpu" and asked not in (None, "float32"):
            ignored = option("dtype", asked)
            notify(f"{ignored} changes nothing on the CPU, where qpack computes in float32")
        warn_of_ignored_keys(file.hparams)
        self._file = file
        self._options = options | {"device": device, "source": file.source}
        self.engine = Engine(file.header, file.config, context, dtype=asked, **self._options)
        self.weights: Model = self.engine.weights
        self.dtype = self.engine.dtype
        self._scheduler = Scheduler(self.engine, parallel, keep_cache, cache_bytes)

    @property
    def replays_graph(self) -> bool:
        return self.engine.backend.has_graph

    def generate(self, request: Request) -> TokenStream:
        return self._scheduler.submit(request)

    def hidden_states(self, ids: list[int], wanted: int) -> Floats:
        """What the output layer takes, for the last `wanted` tokens of a new text."""
        engine = self.engine
        return self._scheduler.between_steps(
            lambda: engine.hidden_states([Feed(engine.new_sequence(), ids, wanted)])
        )

    def logits(self, hidden: Floats) -> Floats:
        """Raises unless they are finite."""
        logits = self._scheduler.between_steps(lambda: self.engine.output_layer.logits(hidden))
        if not np.isfinite(logits).all():
            raise self.engine.not_finite()
        return logits

    def load_output_layer(self, cleanup: ExitStack) -> Callable[[Floats], Floats]:
        """A function like `logits` that outlasts `close`, with only the tensors that it needs."""
        config = self._file.config
        options = self._options | {"progress": None}
        names = output_tensors(config)
        weights, tensors = Tensors.load(self._file.header, names, config.norm_epsilon, **options)
        cleanup.callback(weights.close)
        backend = backend_for(weights, self.dtype, (), self.engine.context)
        cleanup.callback(backend.close)
        return OutputLayer(config, tensors, backend).logits

    def close(self) -> None:
        self._scheduler.close()


def resolve_device(device: object) -> str:
    """Turns "auto" into a device. It warns only if the machine has a GPU that cannot be used."""
    if str(device) != "auto":
        return str(device)
    try:
        discovery.ready_gpu()
    except DeviceError as error:
        if list_cards():
            warn(f"using the CPU, since {error}", FallbackWarning)
        return "cpu"
    return "cuda"
