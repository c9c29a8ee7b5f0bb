"""Drafts from a smaller model with the same vocabulary."""

from contextlib import nullcontext

from qpack.loaders.decoding.prefix_cache import PrefixCache
from qpack.loaders.decoding.text.prompts import shared_length
from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.operators.base import Floats
from .drafter import Drafter, Guess, likeliest
from .timing import GuessTimes

# It takes in the text only when it must guess, or is so far behind that others would wait for it.
_MOST_TOKENS_BEHIND = 256
# A guess that first takes in more tokens than this says little about the time of the next.
_MOST_TIMED_TOKENS = 4


class DraftModel:
    """What all requests share. It guesses only tokens under `vocabulary`, the large model's."""

    def __init__(self, engine: Engine, vocabulary: int, cache: PrefixCache | None) -> None:
        self.engine = engine
        self.vocabulary = vocabulary
        self.cache = cache
        self.times = GuessTimes()

    def open(self, _: Sequence) -> Drafter:
        return _ModelDrafter(self)

    def close(self) -> None:
        self.engine.close()
        if self.cache is not None:
            self.cache.clear()


class _ModelDrafter(Drafter):
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._sequence: Sequence | None = None
        # The sequence is known to match the text this far. After that it may hold old drafts.
        self._settled = 0

    def guess(self, text: list[int], draft: list[int]) -> Guess | None:
        engine = self._model.engine
        if len(text) + len(draft) > engine.context:
            return None
        sequence = self._trimmed(text, draft)
        if draft and sequence.needs_checkpoint and len(sequence.tokens) <= len(text):
            self._take_in(sequence, text)
            sequence.checkpoint()
        length = len(sequence.tokens)
        tokens = self._known(text[length:] + draft[max(length - len(text), 0) :])
        is_timed = len(tokens) <= _MOST_TIMED_TOKENS
        with self._model.times.timing() if is_timed else nullcontext():
            (logits,) = engine.logits([Feed(sequence, tokens)])
            return likeliest(logits[: self._model.vocabulary])

    def seconds(self, draft: list[int]) -> float:
        return self._model.times.seconds

    def follow(self, text: list[int], hidden: Floats | None, end: int) -> None:
        if self._settled + _MOST_TOKENS_BEHIND <= end <= self._model.engine.context:
            self._take_in(self._trimmed(text, []), text[:end])

    def close(self) -> None:
        if self._model.cache is not None and self._sequence is not None:
            self._model.cache.keep(self._sequence)
        self._sequence = None

    def _trimmed(self, text: list[int], draft: list[int]) -> Sequence:
        """Its sequence, with as much as it has of the text and the draft but their last token."""
        if self._sequence is None:
            self._sequence = self._new_sequence(text)
        sequence = self._sequence
        start = min(self._settled, len(sequence.tokens), len(text) - 1)
        shared = shared_length(sequence.tokens[start:], self._known(text[start:] + draft)[:-1])
        self._settled = min(sequence.trim(start + shared), len(text))
        return sequence

    def _new_sequence(self, text: list[int]) -> Sequence:
        cache = self._model.cache
        if cache is None:
            return self._model.engine.new_sequence()
        return cache.making_room(lambda: cache.sequence_for(text[:-1]))

    def _take_in(self, sequence: Sequence, text: list[int]) -> None:
        tokens = self._known(text[len(sequence.tokens) :])
        self._model.engine.hidden_states([Feed(sequence, tokens, wanted=0)])
        self._settled = len(text)

    def _known(self, tokens: list[int]) -> list[int]:
        """The large model may have more padding tokens, for which any other will do."""
        last = self._model.engine.config.vocabulary - 1
        return [min(token, last) for token in tokens]
