"""`TokenLoop`: prefills a prompt in the engine, and then decodes a token at a time."""

from collections.abc import Iterator

import numpy as np

from qpack.format_spec.base.workers import Progress
from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.operators.base import Floats
from .failures import not_finite
from .prompts import UNSETTLED_TOKENS, shared_length
from .sampling import Sampler
from .text_generator import Request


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
        sampler = Sampler(request.sampling, request.prompt, request.suppressed)
        text = list(request.prompt)
        sequence: Sequence | None = None
        for _ in range(request.count):
            if sequence is None:
                sequence = self._take_sequence(request)
                logits = self._prefill(sequence, text, request.progress)
            elif sequence is self._kept and self._owner is not request:
                sequence = self._engine.new_sequence()
                logits = self._engine.logits([Feed(sequence, text)])
            else:
                logits = self._engine.logits([Feed(sequence, text[-1:])])
            if not np.isfinite(logits).all():
                sequence.trim(0)
                raise not_finite(self._engine.weights)
            text.append(sampler.choose(logits[0]))
            yield text[-1]
            if text[-1] in request.stop_tokens:
                return

    def forget(self) -> None:
        """Free the kept sequence."""
        self._kept = None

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
