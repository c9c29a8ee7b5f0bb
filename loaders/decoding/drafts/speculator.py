"""`Speculator`: drafts as many tokens for a step as gives the most expected tokens a second."""

from collections.abc import Callable, Mapping

from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.rollback import MOST_DRAFT_STEP_TOKENS
from .acceptance import Acceptance
from .draft import Draft, Prices
from .drafter import Drafter
from .timing import StepTimes

# A step with drafts has one of these sizes. Each must be recorded, and on a GPU be a graph.
_STEP_SIZES = (2, 3, 4, 5, 6, 8, 12, 16, 24, MOST_DRAFT_STEP_TOKENS)
_LONGEST_DRAFT = 15
_LEAST_CHANCE = 0.05
# A step is at most this many times the largest that has been timed, so a wrong guess at its time
# costs little.
_MOST_GROWTH = 3
# One step in so many is a probe, which asks the model for a guess even if that is unlikely to pay.
_PROBE_INTERVAL = 32


class _Step:
    """A step whose drafts grow. `seconds` has its time for each size that it may end up with."""

    def __init__(self, drafts: list[Draft], seconds: dict[int, float]) -> None:
        self.size = len(drafts)
        self._drafts = drafts
        self._seconds = seconds
        # The tokens that it is expected to give, if it is cut to each size.
        self._expected = {self.size: float(self.size)}
        # Whose each drafted token is.
        self._owners: list[Draft] = []

    def add_token_of(self, draft: Draft) -> None:
        self._owners.append(draft)
        self._expected[self.size + 1] = self._expected[self.size] + draft.chance
        self.size += 1

    def prices(self) -> Prices:
        """At which more guesses would be just as good as the best size so far."""
        best = self._best_size()
        rate = self._rate(best)
        shortfall = self._expected[best] - self._expected[self.size]
        of_verifying = {
            size - self.size: shortfall + rate * (seconds - self._seconds[best])
            for size, seconds in self._seconds.items()
            if size > self.size
        }
        return Prices(rate, of_verifying)

    def best_drafts(self) -> dict[Draft, list[int]]:
        kept = self._owners[: self._best_size() - len(self._drafts)]
        return {draft: draft.tokens[: kept.count(draft)] for draft in dict.fromkeys(kept)}

    def _best_size(self) -> int:
        return max((size for size in self._seconds if size <= self.size), key=self._rate)

    def _rate(self, size: int) -> float:
        drafting_seconds = sum(draft.seconds for draft in self._drafts)
        return self._expected[size] / (self._seconds[size] + drafting_seconds)


class Speculator:
    """`open_model` gives a request's draft model or MTP layer, for the request's own sequence.

    `warm_ups` is for `StepTimes`.
    """

    def __init__(
        self,
        open_model: Callable[[Sequence], Drafter] | None = None,
        warm_ups: int = 1,
    ) -> None:
        self.times = StepTimes(warm_ups)
        self._open_model = open_model
        self._greedy_acceptance = Acceptance()
        self._sampled_acceptance = Acceptance()
        self._steps = 0

    def new_draft(self, text: list[int], sequence: Sequence, is_greedy: bool) -> Draft:
        model = None if self._open_model is None else self._open_model(sequence)
        general = self._greedy_acceptance if is_greedy else self._sampled_acceptance
        return Draft(text, model, general)

    def plan(self, rooms: Mapping[Draft, int], step_tokens: int) -> dict[Draft, list[int]]:
        """The tokens that each draft adds to a step in which all their requests decode.

        `rooms` has the most that each may add, and `step_tokens` is the most for the whole step.
        """
        for draft in rooms:
            draft.restart()
        plain_size = len(rooms)
        largest = min(step_tokens, _MOST_GROWTH * self.times.largest_timed)
        sizes = [size for size in _STEP_SIZES if plain_size < size <= largest]
        if not (sizes and self.times.pace):
            return {}
        self._steps += 1
        is_probe = self._steps % _PROBE_INTERVAL == 0
        step = _Step(list(rooms), self.times.seconds([plain_size, *sizes]))
        growing = [draft for draft, room in rooms.items() if room]
        while growing and step.size < sizes[-1]:
            draft = max(growing, key=lambda draft: draft.chance)
            has_grown = draft.extend(step.prices, is_probe)
            if has_grown:
                step.add_token_of(draft)
            is_full = len(draft.tokens) == min(rooms[draft], _LONGEST_DRAFT)
            if not has_grown or is_full or draft.chance < _LEAST_CHANCE:
                growing.remove(draft)
        return step.best_drafts()
