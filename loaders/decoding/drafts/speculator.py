"""`Speculator`: drafts as many tokens for a step as gives the most expected tokens a second."""

from collections import Counter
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
# One step in so many is a probe, which tries what the measurements have ruled out: it asks the
# model for a guess, and takes drafted tokens to cost only a share of their time.
_PROBE_INTERVAL = 32
_PROBE_COST_SHARE = 0.7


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
        sizes = [size for size in _STEP_SIZES if plain_size < size <= step_tokens]
        if not (sizes and self.times.pace):
            return {}
        self._steps += 1
        is_probe = self._steps % _PROBE_INTERVAL == 0
        seconds = self._step_seconds(plain_size, sizes, is_probe)
        # The expected tokens of a step of each size, and the draft of each token that is added.
        expected = {plain_size: float(plain_size)}
        owners: list[Draft] = []

        def rate_of(size: int) -> float:
            return expected[size] / (seconds[size] + sum(draft.seconds for draft in rooms))

        def best_size() -> int:
            return max((size for size in seconds if size in expected), key=rate_of)

        def prices(size: int) -> Prices:
            best = best_size()
            rate = rate_of(best)
            at_par = {
                larger - size: expected[best] - expected[size] + rate * (time - seconds[best])
                for larger, time in seconds.items()
                if larger > size
            }
            return Prices(rate, at_par)

        growing = [draft for draft, room in rooms.items() if room]
        while growing and (size := plain_size + len(owners)) < sizes[-1]:
            draft = max(growing, key=lambda draft: draft.chance)
            has_grown = draft.extend(prices(size), is_probe)
            if has_grown:
                owners.append(draft)
                expected[size + 1] = expected[size] + draft.chance
            is_full = len(draft.tokens) == min(rooms[draft], _LONGEST_DRAFT)
            if not has_grown or is_full or draft.chance < _LEAST_CHANCE:
                growing.remove(draft)
        counts = Counter(owners[: best_size() - plain_size])
        return {draft: draft.tokens[:count] for draft, count in counts.items()}

    def _step_seconds(self, plain_size: int, sizes: list[int], is_probe: bool) -> dict[int, float]:
        plain = self.times.seconds(plain_size)
        share = _PROBE_COST_SHARE if is_probe else 1.0
        return {
            size: plain + (self.times.seconds(size) - plain) * share
            for size in (plain_size, *sizes)
        }
