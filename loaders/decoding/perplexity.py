"""Scores models on a text as llama-perplexity does: the second half of each window.

A KL divergence needs the first model's logits again, which for a long text are tens of gigabytes.
So a temporary file keeps its last hidden states, and its output layer alone is loaded again.
"""

import math
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError, os_errors
from qpack.format_spec.base.workers import Progress
from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.models.config import read_facts
from qpack.loaders.models.header import Header
from qpack.loaders.models.inventory import match_tensors
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.long_text import tokenize_in_pieces
from qpack.loaders.torch.scaled import linear
from .decoder import Decoder
from .output_layer import OutputLayer

_LOGITS_AT_ONCE = 1 << 23


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, values: Tensor) -> None:
        values = values.double()
        self.count += len(values)
        self.total += float(values.sum())
        self.squares += float(values.square().sum())

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None

    @property
    def error(self) -> float | None:
        """The standard error."""
        if self.count < 2:
            return None
        variance = self.squares / self.count - (self.total / self.count) ** 2
        return math.sqrt(max(variance, 0) / (self.count - 1))


@dataclass
class Scores:
    """`loss` is the negative log-likelihood. The others compare with the first model."""

    loss: Mean = field(default_factory=Mean)
    divergence: Mean = field(default_factory=Mean)
    same_top_token: Mean = field(default_factory=Mean)


class _Spool:
    """Tensors' bytes in a temporary file, to be read back in order."""

    def __init__(self, closing: ExitStack) -> None:
        self._action = f"keep a temporary file in {tempfile.gettempdir()} (TMPDIR moves it)"
        with os_errors(self._action):
            self._file = closing.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115

    def write(self, values: Tensor) -> None:
        data = values.cpu().contiguous().view(torch.uint8).flatten().numpy().data
        with os_errors(self._action):
            while data:
                data = data[self._file.write(data) :]

    def rewind(self) -> None:
        self._file.seek(0)

    def read(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu")
        with os_errors(self._action):
            self._file.readinto(values.view(torch.uint8).numpy().data)
        return values


class Evaluation:
    """A tokenized text, in `windows` of `context` tokens. Tokens after the last are not used."""

    def __init__(self, tokenizer: Tokenizer, text: Iterable[str], context: int) -> None:
        self._vocabulary, self._bos = len(tokenizer), tokenizer.added_bos
        self.context, self.tokens = context, 0
        self._first: tuple[OutputLayer, tuple[int, ...], torch.dtype] | None = None
        with ExitStack() as closing:
            self._ids, self._hidden = _Spool(closing), _Spool(closing)
            start = [] if self._bos is None else [self._bos]
            for ids in filter(None, chain([start], tokenize_in_pieces(tokenizer, text))):
                self._ids.write(torch.tensor(ids, dtype=torch.int64))
                self.tokens += len(ids)
            self._closing = closing.pop_all()
        self.windows = self.tokens // context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @torch.inference_mode()
    def score(self, model: Any, is_compared: bool, progress: Progress) -> Scores:
        """Score a model. The first keeps its hidden states if `is_compared` with later ones."""
        decoder, head, scores = Decoder(model, self.context), OutputLayer(model), Scores()
        half, first = self.context // 2, self._first
        self._ids.rewind()
        self._hidden.rewind()
        for window in range(self.windows):
            progress(window, self.windows)
            ids = self._ids.read((self.context,), torch.int64).to(model.device)
            if self._bos is not None:
                ids[0] = self._bos
            hidden, targets = decoder.hidden_states(ids)[half:-1], ids[half + 1 :]
            if first is None and is_compared:
                self._hidden.write(hidden)
                self._first = head, hidden.shape[1:], hidden.dtype
            rows = max(1, _LOGITS_AT_ONCE // self._vocabulary)
            for states, wanted in zip(
                *(torch.split(x, rows) for x in (hidden, targets)), strict=True
            ):
                found = self._log_probabilities(head, states)
                if not found.isfinite().all():
                    raise QpackError(f"{model.name_or_path}: {head.not_finite()}")
                scores.loss.add(-found.gather(-1, wanted[:, None]))
                if first:
                    first_head, width, dtype = first
                    states = self._hidden.read((len(states), *width), dtype).to(model.device)
                    expected = self._log_probabilities(first_head, states)
                    scores.divergence.add((expected.exp() * (expected - found)).sum(-1))
                    scores.same_top_token.add(expected.argmax(-1) == found.argmax(-1))
        progress(self.windows, self.windows)
        return scores

    def load_first_output_layer(self, header: Header, device: str, **load_options: Any) -> None:
        """Call this once the first model has been scored and closed."""
        assert self._first is not None
        head, _, dtype = self._first
        sources = match_tensors(read_facts(header))
        own = {name: one for name, one in sources.items() if name.startswith("lm_head.")}
        parameters = Parameters(header, own, device, **load_options)
        self._closing.callback(parameters.loaded.close)
        head.linear = linear(parameters.take_matrix(["lm_head.weight"], dtype))

    def _log_probabilities(self, head: OutputLayer, hidden: Tensor) -> Tensor:
        """The output layer may have padding rows, which stand for no token."""
        return head.adjust(head.linear(hidden))[:, : self._vocabulary].log_softmax(-1)
