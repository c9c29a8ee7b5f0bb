"""`TokenLoop`: prefills a prompt in the engine, and then decodes a token at a time."""

import math
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from qpack.format_spec.base.workers import Progress
from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.operators.base import Floats
from .request import Request
from .sampling.sampler import Sampler
from .text.prompts import UNSETTLED_TOKENS, shared_length


class TokenLoop:
    """With `keep_cache`, a request prefills only what it does not share with the last text.

    Each request takes the kept sequence over. An earlier one that goes on prefills a new sequence.
    """

    def __init__(self, engine: Engine, keep_cache: bool) -> None:
        self._engine = engine
        self._keeps_cache = keep_cache
        self._kept: Sequence | None = None
        self._owner: Request | None = None

    def generate(self, request: Request) -> Iterator[int]:
        if not request.count:
            return
        text = list(request.prompt)
        sequence = self._take_sequence(request)
        logits = self._prefill(sequence, text, request.progress)
        tokens = self._continue(request.sampler, sequence, logits, request.count)
        for done in range(request.count):
            if sequence is self._kept and self._owner is not request:
                sequence = self._engine.new_sequence()
                logits = self._engine.logits([Feed(sequence, text)])
                tokens = self._continue(request.sampler, sequence, logits, request.count - done)
            text.append(next(tokens))
            yield text[-1]
            if text[-1] in request.stop_tokens:
                return

    def forget(self) -> None:
        """Free the kept sequence."""
        self._kept = None

    def _continue(
        self, sampler: Sampler, sequence: Sequence, logits: Floats, count: int
    ) -> Iterator[int]:
        """Up to `count` tokens, the first of which is chosen from these logits."""
        engine = self._engine
        while True:
            if not np.isfinite(logits).all():
                self._refuse(sequence)
            token = sampler.choose(logits[0])
            yield token
            # A GPU finds the likeliest token itself, and so need not wait for the host.
            if sampler.is_greedy and engine.weights.report.arch:
                break
            logits = engine.logits([Feed(sequence, [token])])
        for choice in engine.greedy_choices(sequence, token, count - 1, sampler.suppressed):
            if not math.isfinite(choice.logit):
                self._refuse(sequence)
            yield choice.token

    def _refuse(self, sequence: Sequence) -> NoReturn:
        sequence.trim(0)
        raise self._engine.not_finite()

    def _take_sequence(self, request: Request) -> Sequence:
        if not self._keeps_cache:
            return self._engine.new_sequence()
        self._owner = request
        if self._kept is None:
            self._kept = self._engine.new_sequence()
        return self._kept

    def _prefill(self, sequence: Sequence, prompt: list[int], progress: Progress | None) -> Floats:
        # The last token always runs, since its logits are needed.
        kept = sequence.trim(shared_length(sequence.tokens, prompt[:-1]))

        def report(*_: int) -> None:
            if progress:
                progress(len(sequence.tokens) - kept, len(prompt) - kept)

        if self._keeps_cache and sequence.needs_checkpoint:
            settled = prompt[kept:-UNSETTLED_TOKENS]
            self._engine.hidden_states([Feed(sequence, settled, wanted=0)], report)
            sequence.checkpoint()
        return self._engine.logits([Feed(sequence, prompt[len(sequence.tokens) :])], report)
