"""Greedy decoding over a static cache. On a GPU, each step is one replay of a CUDA graph."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import round_up
from ..torch.modules import Linear

# Bounds the attention mask and the activations of a long prompt.
_PROMPT_TOKENS_AT_ONCE = 1024
# Attention kernels copy a mask whose rows are not aligned.
_MASK_ALIGNMENT = 16


class GreedyDecoder:
    """For one text at a time, of up to `capacity` tokens or the model's context, if that is less.

    All of its state is in tensors that never move, so a step needs nothing from the host.
    """

    def __init__(self, model: Any, capacity: int) -> None:
        self.capacity = min(capacity, model.config.max_position_embeddings)
        self._body, self._head = model.base_model, model.get_output_embeddings()
        self._device, self._dtype = model.device, model.dtype
        self._vocabulary = model.config.vocab_size
        slots = round_up(self.capacity, _MASK_ALIGNMENT)
        self._cache = StaticCache(config=model.config, max_cache_len=slots)
        # transformers is renaming this argument, and warns about the old name.
        is_renamed = "cache" in inspect.signature(self._body.forward).parameters
        self._cache_argument = {"cache" if is_renamed else "past_key_values": self._cache}
        self._slots = torch.arange(slots, device=self._device)
        self._token = torch.zeros((1, 1), dtype=torch.int64, device=self._device)
        self._position = torch.zeros_like(self._token)
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def replays_graph(self) -> bool:
        return self._graph is not None

    def generate(
        self, prompt: Sequence[int], count: int, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """Up to `count` tokens. A full cache ends them, or one in `stop`, which is given too.

        The first call on a GPU compiles and captures the step before it returns.
        """
        self._check(prompt)
        if self._device.type == "cuda" and self._graph is None:
            self._graph = self._capture()
        return self._tokens(prompt, min(count, self.capacity - len(prompt)), stop)

    def _tokens(self, prompt: Sequence[int], count: int, stop: Collection[int]) -> Iterator[int]:
        for index in range(count):
            if index == 0:
                self._start(prompt)
            elif self._graph is None:
                self.step()
            else:
                with torch.cuda.device(self._device):
                    self._graph.replay()
            yield (token := int(self._token))
            if token in stop:
                return

    @torch.inference_mode()
    def step(self) -> None:
        """Replace the last token by the next. This is what the graph holds."""
        self._choose(self._feed(self._token, self._position))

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
        self._cache.reset()  # type: ignore[no-untyped-call]
        self._position.zero_()
        whole = torch.tensor([list(prompt)], device=self._device)
        for ids in torch.split(whole, _PROMPT_TOKENS_AT_ONCE, 1):
            hidden = self._feed(ids, self._position + self._slots[: ids.shape[1]])
        self._choose(hidden)

    def _feed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """The last token's hidden state. Given a whole mask, transformers makes none itself."""
        future = self._slots > positions[:, None, :, None]
        mask = torch.zeros_like(future, dtype=self._dtype).masked_fill_(future, -torch.inf)
        outputs = self._body(
            input_ids=ids,
            position_ids=positions,
            attention_mask=mask,
            use_cache=True,
            **self._cache_argument,
        )
        self._position += ids.shape[1]
        hidden: Tensor = outputs.last_hidden_state[:, -1:]
        return hidden

    def _choose(self, hidden: Tensor) -> None:
        head = self._head
        self._token.copy_(
            head.argmax(hidden) if isinstance(head, Linear) else head(hidden).argmax(-1)
        )

    def _capture(self) -> torch.cuda.CUDAGraph:
        """A real step first does what a capture may not: compile kernels, allocate the cache."""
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
        return graph
