"""Scores models on a text as llama-perplexity does: the second half of each window.

A KL divergence needs the first model's logits again, which for a long text are tens of gigabytes.
So a temporary file keeps its last hidden states, and its output layer alone is loaded again.
"""

import math
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qpack.format_spec.base.errors import os_errors
from qpack.format_spec.base.workers import Progress
from qpack.loaders.engine.not_finite import NotFiniteError
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.long_text import tokenize_in_pieces
from qpack.loaders.operators.base import Floats
from .runner import Runner
from .sampling.sampler import log_softmax

_LOGITS_AT_ONCE = 1 << 23


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, values: NDArray[Any]) -> None:
        values = values.astype(np.float64)
        self.count += len(values)
        self.total += float(values.sum())
        self.squares += float(np.square(values).sum())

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
    """Arrays' bytes in a temporary file, to be read back in order."""

    def __init__(self, closing: ExitStack) -> None:
        self._action = f"keep a temporary file in {tempfile.gettempdir()} (TMPDIR moves it)"
        with os_errors(self._action):
            self._file = closing.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115

    def write(self, values: NDArray[Any]) -> None:
        data = values.ravel().view(np.uint8).data
        with os_errors(self._action):
            while data:
                data = data[self._file.write(data) :]

    def rewind(self) -> None:
        self._file.seek(0)

    def read(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        values = np.empty(shape, dtype)
        with os_errors(self._action):
            self._file.readinto(values.ravel().view(np.uint8).data)
        return values


class Evaluation:
    """A tokenized text, in `windows` of `context` tokens. Tokens after the last are not used."""

    def __init__(self, tokenizer: Tokenizer, text: Iterable[str], context: int) -> None:
        self._vocabulary = len(tokenizer)
        self._bos = tokenizer.added_bos
        self.context = context
        self.tokens = 0
        self._first_logits: Callable[[Floats], Floats] | None = None
        self._first_width = 0
        with ExitStack() as closing:
            self._ids = _Spool(closing)
            self._hidden = _Spool(closing)
            start = [] if self._bos is None else [self._bos]
            for ids in filter(None, chain([start], tokenize_in_pieces(tokenizer, text))):
                self._ids.write(np.array(ids, np.int64))
                self.tokens += len(ids)
            self._closing = closing.pop_all()
        self.windows = self.tokens // context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def score(self, model: Runner, is_compared: bool, progress: Progress) -> Scores:
        """Score a model. The first keeps its hidden states if `is_compared` with later ones."""
        scores = Scores()
        rows = max(1, _LOGITS_AT_ONCE // self._vocabulary)
        self._ids.rewind()
        self._hidden.rewind()
        for window in range(self.windows):
            progress(window, self.windows)
            ids = self._ids.read((self.context,), np.int64)
            if self._bos is not None:
                ids[0] = self._bos
            targets = ids[self.context // 2 + 1 :]
            hidden = model.hidden_states(ids[:-1].tolist(), len(targets))
            if is_compared and self._first_logits is None:
                self._hidden.write(hidden)
                self._first_width = hidden.shape[1]
            for start in range(0, len(targets), rows):
                self._add(
                    scores, model, hidden[start : start + rows], targets[start : start + rows]
                )
        progress(self.windows, self.windows)
        return scores

    def compare_with(self, first: Runner) -> None:
        """Call this once the first model has been scored and closed."""
        self._first_logits = first.load_output_layer(self._closing)

    def _add(
        self, scores: Scores, model: Runner, hidden: Floats, targets: NDArray[np.int64]
    ) -> None:
        try:
            found = self._log_probabilities(model.logits(hidden))
        except NotFiniteError as error:
            raise NotFiniteError(f"{model.weights.report.file}: {error}") from None
        scores.loss.add(-found[np.arange(len(targets)), targets])
        if self._first_logits:
            first_hidden = self._hidden.read((len(hidden), self._first_width), np.float32)
            expected = self._log_probabilities(self._first_logits(first_hidden))
            scores.same_top_token.add(expected.argmax(-1) == found.argmax(-1))
            scores.divergence.add((np.exp(expected) * (expected - found)).sum(-1))

    def _log_probabilities(self, logits: Floats) -> Floats:
        """The output layer may have padding rows, which stand for no token."""
        return log_softmax(logits[:, : self._vocabulary])
