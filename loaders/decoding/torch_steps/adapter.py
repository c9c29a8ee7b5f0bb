"""A transformers model and its `Decoder`, as a `Runner`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qpack.loaders.core.model import Model
from qpack.loaders.decoding.failures import NotFiniteError
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.text_generator import LatestStream, Request
from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.hf.pretrained import build_model, read_config
from qpack.loaders.models.inventory import match_tensors
from qpack.loaders.operators.base import Floats
from qpack.loaders.torch.scaled import linear
from .decoder import Decoder
from .output_layer import OutputLayer


class TorchRunner:
    def __init__(
        self,
        file: ModelFile,
        device: str,
        context: int,
        keep_cache: bool,
        dtype: Any,
        **options: Any,
    ) -> None:
        # transformers' advice on optional kernels would interrupt the generated text.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        self._file = file
        self._device = device
        self._options: dict[str, Any] = options | {"source": file.source}
        config = read_config(file.header)
        self._model = build_model(file.header, config, device, dtype, **self._options)
        self.weights: Model = self._model.qpack
        self.dtype = str(self._model.dtype).removeprefix("torch.")
        self._new_decoder = partial(Decoder, self._model, context, remembers=keep_cache)
        self._decoder: Decoder | None = None
        self._output_layer = OutputLayer(self._model)
        self._streams = LatestStream()

    @property
    def replays_graph(self) -> bool:
        return self._decoder is not None and self._decoder.replays_graph

    def generate(self, request: Request) -> Iterator[int]:
        with _raising_memory_errors():
            if self._decoder is None:
                self._model.generation_config.suppress_tokens = list(request.suppressed)
                self._decoder = self._new_decoder()
            self._decoder.sample_by(request.sampling)
            tokens = self._decoder.generate(request.prompt, request.count, request.stop_tokens)
        return self._streams.begin(_with_memory_errors(tokens))

    def hidden_states(self, ids: list[int], wanted: int) -> Floats:
        with _raising_memory_errors():
            hidden = self._new_decoder().hidden_states(torch.tensor(ids, device=self._model.device))
            return _to_numpy(hidden[-wanted:])

    @torch.inference_mode()
    def logits(self, hidden: Floats) -> Floats:
        head = self._output_layer
        with _raising_memory_errors():
            states = torch.from_numpy(hidden).to(self._model.device, self._model.dtype)
            logits = head.adjust(head.linear(states))
        if not logits.isfinite().all():
            raise NotFiniteError(str(head.not_finite()))
        return _to_numpy(logits)

    def load_output_layer(self, cleanup: ExitStack) -> Callable[[Floats], Floats]:
        sources = match_tensors(self._file.facts)
        own = {name: source for name, source in sources.items() if name.startswith("lm_head.")}
        options = self._options | {"progress": None}
        parameters = Parameters(self._file.header, own, self._device, **options)
        cleanup.callback(parameters.loaded.close)
        matrix = parameters.take_matrix(["lm_head.weight"], self._model.dtype)
        self._output_layer.linear = linear(matrix)
        return self.logits

    def close(self) -> None:
        self.weights.close()
        self._decoder = None


def _to_numpy(values: Tensor) -> Floats:
    return values.float().cpu().numpy()


@contextmanager
def _raising_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


def _with_memory_errors(tokens: Iterator[int]) -> Iterator[int]:
    with _raising_memory_errors():
        yield from tokens
