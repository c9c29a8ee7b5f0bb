"""Generate one text at a time. On a GPU, each step is one replay of a CUDA graph."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qpack.format_spec.base.errors import UsageError
from .. import discovery
from ..hf.architectures import ARCHITECTURES
from ..torch.modules import Linear
from .fused_step import FusedStep
from .model_step import ModelStep
from .sampling import Sampler, Sampling


class Decoder:
    """For texts of up to `capacity` tokens, or the model's context. With no `sampling`, greedy.

    All of its state is in tensors on the device, so a step needs nothing from the host.
    """

    def __init__(self, model: Any, capacity: int, sampling: Sampling | None = None) -> None:
        self.capacity = min(capacity, model.config.max_position_embeddings)
        self._head, self._device = model.get_output_embeddings(), model.device
        self._vocabulary, self._is_cuda = model.config.vocab_size, model.device.type == "cuda"
        gpu = discovery.open_gpu(self._device.index) if model.qpack.report.arch else None
        record = next(a for a in ARCHITECTURES.values() if a.model_class == type(model).__name__)
        self._step: FusedStep | ModelStep
        if record.plain_layers:
            self._step = FusedStep(model, self.capacity, record.blocks[-1].gate, gpu)
        else:
            self._step = ModelStep(model, self.capacity)
        self._sampler = sampling and Sampler(sampling, self.capacity + 1, self._device)
        self._looks_ahead = self._is_cuda and not (gpu and "lookahead" in gpu.switched_off)
        self._token = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._received = torch.zeros((2, 1), dtype=torch.int64, pin_memory=self._is_cuda)
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def replays_graph(self) -> bool:
        return self._graph is not None

    @torch.inference_mode()
    def generate(
        self, prompt: Sequence[int], count: int, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """Up to `count` tokens. A full context ends them, or one in `stop`, which is given too.

        On a GPU it compiles and captures the step before it returns.
        """
        self._check(prompt)
        if self._step.reserve(len(prompt) + 1) or self._graph is None:
            self._graph = None
            if self._is_cuda:
                self._step.position.zero_()
                self._capture()
        return self._tokens(prompt, min(count, self.capacity - len(prompt)), stop)

    def _tokens(self, prompt: Sequence[int], count: int, stop: Collection[int]) -> Iterator[int]:
        """The GPU gets the next step before the host waits for this one's token."""
        reads: list[Callable[[], int]] = []
        for index in range(count):
            while (queued := index + len(reads)) < min(index + 1 + self._looks_ahead, count):
                self._advance(len(prompt) + queued) if queued else self._start(prompt)
                reads.append(self._read_later(self._received[queued % 2]))
            yield (token := reads.pop(0)())
            if token in stop:
                return

    @torch.inference_mode()
    def step(self) -> None:
        """Replace the last token by the next. This is what the graph holds."""
        self._choose(self._step.decode(self._token))

    def _check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise UsageError("the prompt has no tokens")
        if len(prompt) >= self.capacity:
            raise UsageError(
                f"the prompt's {len(prompt):,} tokens leave no room in a context of "
                f"{self.capacity:,}"
            )
        if outside := [token for token in prompt if not 0 <= token < self._vocabulary]:
            raise UsageError(f"the model has {self._vocabulary:,} tokens, so no token {outside[0]}")

    @torch.inference_mode()
    def _start(self, prompt: Sequence[int]) -> None:
        if self._sampler:
            self._sampler.start()
        self._choose(self._step.prefill(torch.tensor(list(prompt), device=self._device)))

    @torch.inference_mode()
    def _advance(self, length: int) -> None:
        has_moved = self._step.reserve(length)
        if self._graph is None:
            self.step()
        elif has_moved:
            self._capture()
        else:
            with torch.cuda.device(self._device):
                self._graph.replay()

    def _choose(self, hidden: Tensor) -> None:
        if self._sampler:
            token = self._sampler.choose(self._head(hidden), self._step.position)
        elif isinstance(self._head, Linear):
            token = self._head.argmax(hidden)
        else:
            token = self._head(hidden).argmax(-1)
        self._token.copy_(token)

    def _read_later(self, received: Tensor) -> Callable[[], int]:
        received.copy_(self._token, non_blocking=True)
        arrival = torch.cuda.current_stream(self._device).record_event() if self._is_cuda else None

        def read() -> int:
            if arrival:
                arrival.synchronize()
            return int(received)

        return read

    def _capture(self) -> None:
        """Takes one real step first, which does what a capture may not, such as compiling."""
        with torch.cuda.device(self._device):
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self.step()
                # Other threads may be using the GPU, and `torch.cuda.graph` would wait for them.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.step()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(side)
        self._graph = graph
