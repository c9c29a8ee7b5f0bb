"""Tells from a reply's tokens whether it is still reasoning."""

from qpack.loaders.models.tokenizer.interface import Tokenizer
from .block_separator import separator_for
from .prompts import Prompt
from .separator import Phase
from .text_stream import Detokenizer

__all__ = ["Phase", "ReasoningTracker"]


class ReasoningTracker:
    """Follows a reply's tokens, for a sampler that constrains only the answer.

    A text to continue, and a model without markers for reasoning, are in their answer at once.
    An answer may start with blank lines, which a `Reply` leaves out after reasoning.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        markers = prompt.markers(tokenizer)
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt.ids, markers.controls)
        self._separator = separator_for(markers, prompt.chat or "")

    @property
    def phase(self) -> Phase:
        return self._separator.phase

    def opening_tokens(self) -> list[int]:
        """While the phase is UNDECIDED, the next tokens that open reasoning or go on opening it."""
        if self.phase is not Phase.UNDECIDED:
            return []
        tokens = set()
        for opening in self._separator.openings():
            ids = self._tokenizer.encode(opening, add_special_tokens=False)
            tokens.add(ids[0])
        return sorted(tokens)

    def add(self, token: int) -> None:
        self._separator.add(self._detokenizer.add(token))
