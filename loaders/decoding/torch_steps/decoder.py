"""The generation loop, at batch size 1. On a GPU, each decode step replays a CUDA graph."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qpack.loaders.decoding.prompts import UNSETTLED_TOKENS, check_prompt, shared_length
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.hf.fusion import blocks_in, has_foreign_hooks, is_untouched
from .capture import Capturer
from .fused_step import FusedStep
from .model_step import ModelStep
from .output_layer import OutputLayer
from .sampler import Sampler
from .step import Step


class Decoder:
    """Generates tokens, greedily unless given `sampling`, in a context of at most `capacity`.

    With `remembers`, it reuses the KV cache for the prefix that a prompt shares with the previous
    text, even an interrupted one. Its state is on the device, so a step needs nothing from the
    host.
    """

    def __init__(
        self, model: Any, capacity: int, sampling: Sampling | None = None, remembers: bool = False
    ) -> None:
        self.capacity = min(capacity, model.config.max_position_embeddings)
        self._output_layer, self._device, self._name = (
            OutputLayer(model),
            model.device,
            type(model).__name__,
        )
        self._vocabulary, self._is_cuda = model.config.vocab_size, model.device.type == "cuda"
        gpu = discovery.open_gpu(self._device.index) if model.qpack.report.arch else None
        self._step = _step_for(model, self.capacity, gpu)
        self._sampling: Sampling | None = None
        self._sampler: Sampler | None = None
        self._looks_ahead = self._is_cuda and not (gpu and "lookahead" in gpu.switched_off)
        # The token and the bits of its NaN check, side by side so that one copy fetches both.
        self._chosen = torch.zeros(2, dtype=torch.int64, device=self._device)
        self._received = torch.zeros(
            (2, 2), dtype=torch.int64, device="cpu", pin_memory=self._is_cuda
        )
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_tried = self._is_stale = False
        self._remembers = remembers
        self._text: list[int] = []
        self.sample_by(sampling)

    def sample_by(self, sampling: Sampling | None) -> None:
        """Change the sampling for the texts to come. The KV cache stays."""
        if sampling != self._sampling:
            self._sampling, self._is_stale = sampling, True
            self._sampler = (
                Sampler(sampling, 0, self._device, self._vocabulary) if sampling else None
            )

    @cached_property
    def _capturer(self) -> Capturer:
        return Capturer(self._device)

    @property
    def replays_graph(self) -> bool:
        return self._graph is not None

    @torch.inference_mode()
    def generate(
        self, prompt: Sequence[int], count: int, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """Yield up to `count` tokens, ending at a full context or after yielding one in `stop`.

        On a GPU it compiles and captures the step before it returns, unless it reuses the KV cache.
        """
        check_prompt(prompt, self.capacity, self._vocabulary)
        kept = self._step.rewind(shared_length(self._text, prompt[:-1]) if self._remembers else 0)
        self._text = list(prompt[:kept])
        self._reserve(len(prompt) + 1)
        if self._is_cuda and not kept and (not self._is_tried or (self._graph and self._is_stale)):
            self._graph, self._is_tried = None, False
            # A recurrent layer takes another code path once it has a state, so give it one first.
            if self._step.needs_checkpoint:
                self._step.run(self._chosen[:1])
            self._capture()
            self._step.rewind(0)
        return self._tokens(prompt, min(count, self.capacity - len(prompt)), stop)

    def _tokens(self, prompt: Sequence[int], count: int, stop: Collection[int]) -> Iterator[int]:
        """Yield tokens. On a GPU, the next step is queued before the host waits for this one."""
        reads: list[Callable[[], int]] = []
        for index in range(count):
            while (queued := index + len(reads)) < min(index + 1 + self._looks_ahead, count):
                self._advance(len(prompt) + queued) if queued else self._start(prompt)
                reads.append(self._read_later(self._received[queued % 2]))
            self._text.append(token := reads.pop(0)())
            yield token
            if token in stop:
                return

    @torch.inference_mode()
    def step(self) -> None:
        """Run one decode step, replacing the last token by the next. The CUDA graph holds this."""
        self._choose(self._step.run(self._chosen[:1]))

    @torch.inference_mode()
    def hidden_states(self, ids: Tensor) -> Tensor:
        """The last hidden state at every position of a new text, which replaces the KV cache's."""
        self._text = []
        self._step.rewind(0)
        self._reserve(len(ids))
        return self._step.run(ids, every_position=True)

    @torch.inference_mode()
    def _start(self, prompt: Sequence[int]) -> None:
        if self._sampler:
            self._sampler.start(prompt)
        ids = torch.tensor(list(prompt[len(self._text) :]), device=self._device)
        self._text = list(prompt)
        if self._remembers and self._step.needs_checkpoint:
            settled, ids = ids[:-UNSETTLED_TOKENS], ids[-UNSETTLED_TOKENS:]
            if len(settled):
                self._step.run(settled)
            self._step.checkpoint()
        self._choose(self._step.run(ids))

    @torch.inference_mode()
    def _advance(self, length: int) -> None:
        self._reserve(length)
        if self._graph is None:
            self.step()
        elif self._is_stale:
            self._capture()
        else:
            with torch.cuda.device(self._device):
                self._graph.replay()

    def _reserve(self, length: int) -> None:
        self._is_stale |= self._step.reserve(length)
        if self._sampler:
            self._sampler.reserve(self._step.slots + 1)

    def _choose(self, hidden: Tensor) -> None:
        token, nan_check = self._output_layer.choose(hidden, self._sampler, self._step.position)
        self._chosen[:1].copy_(token)
        self._chosen[1:].view(torch.float64).copy_(nan_check)

    def _read_later(self, received: Tensor) -> Callable[[], int]:
        received.copy_(self._chosen, non_blocking=True)
        arrival = torch.cuda.current_stream(self._device).record_event() if self._is_cuda else None

        def read() -> int:
            if arrival:
                arrival.synchronize()
            if not math.isfinite(received.view(torch.float64)[1]):
                raise self._output_layer.not_finite()
            return int(received[0])

        return read

    def _capture(self) -> None:
        """Capture the CUDA graph. Its warm-up run also advances the text by one token."""
        self._graph = self._capturer.capture(self.step, None if self._is_tried else self._name)
        self._is_tried, self._is_stale = True, False


def _step_for(model: Any, capacity: int, gpu: Device | None) -> Step:
    """The fastest Step implementation that is correct for this model."""
    record = model.qpack_architecture
    if not record.plain_layers or _needs_forward_passes(model):
        return ModelStep(model, capacity, gpu)
    gate = next((block.gate for block in record.blocks if block.name == "mlp"), None)
    return FusedStep(model, capacity, gate, gpu)


def _needs_forward_passes(model: Any) -> bool:
    """Whether a layer has an adapter or a hook, which the fused steps would skip."""
    blocks = blocks_in(model, model.qpack_architecture)
    # PEFT's `modules_to_save` puts a wrapper in the place of any module, even a norm.
    if any("modules_to_save" in one._modules for one in model.model.modules()):
        return True
    return has_foreign_hooks(model.model.layers) or not all(is_untouched(*one) for one in blocks)
