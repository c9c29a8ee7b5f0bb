"""The tokens that may still be chosen, and the samplers that narrow them down."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.operators.base import Floats

_BLOCK = 512


@dataclass(frozen=True)
class Candidates:
    """`ids` are in ascending order, and at least one of their `logits` is finite."""

    ids: NDArray[np.intp]
    logits: Floats

    def weights(self) -> Floats:
        """Their probabilities, relative to the likeliest one's."""
        weights: Floats = self.logits - self.logits.max()
        return np.exp(weights, out=weights)

    def likeliest(self) -> "Candidates":
        return self._take(np.array([self.logits.argmax()]))

    def at_temperature(self, temperature: float) -> "Candidates":
        if temperature == 0:
            return self.likeliest()
        scaled = self.logits / np.float32(temperature)
        # A temperature that is so low that it overflows is as good as 0.
        return Candidates(self.ids, scaled) if np.isfinite(scaled.max()) else self.likeliest()

    def top_k(self, count: int) -> "Candidates":
        """Those that tie with the last one stay too."""
        if not 0 < count < len(self.ids):
            return self
        return self._at_least(np.partition(self.logits, -count)[-count])

    def min_p(self, share: float) -> "Candidates":
        if share == 0:
            return self
        return self._at_least(self.logits.max() + math.log(share))

    def top_p(self, share: float) -> "Candidates":
        """The fewest that have this share of the probability."""
        if share == 1:
            return self
        weights = self.weights()
        total = float(weights.sum(dtype=np.float64))
        # Tokens that are lighter than this cannot add up to what is left out, so they need no sort.
        negligible = (1 - share) * total / len(weights)
        places = np.flatnonzero(weights >= negligible)
        weights = weights[places]
        descending = np.sort(weights)[::-1]
        count = 1 + int(descending[:-1].cumsum(dtype=np.float64).searchsorted(share * total))
        lightest = descending[count - 1]
        is_kept = weights > lightest
        ties = np.flatnonzero(weights == lightest)
        is_kept[ties[: count - np.count_nonzero(is_kept)]] = True
        return self._take(places.compress(is_kept))

    def draw(self, uniform: float) -> int:
        """The token that a random number from 0 to below 1 picks."""
        if len(self.ids) == 1:
            return int(self.ids[0])
        weights = self.weights()
        # A running sum over a whole vocabulary is slow, so a block is picked first.
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        block, within_block = _pick(blocks, uniform)
        start = block * _BLOCK
        place, _ = _pick(weights[start : start + _BLOCK], within_block)
        return int(self.ids[start + place])

    def _at_least(self, logit: float) -> "Candidates":
        return self._take(np.flatnonzero(self.logits >= logit))

    def _take(self, places: NDArray[np.intp]) -> "Candidates":
        return Candidates(self.ids[places], self.logits[places])


def _pick(weights: Floats, share: float) -> tuple[int, float]:
    """The weight that lies at this share of their sum, and at what share of itself."""
    totals = weights.cumsum(dtype=np.float64)
    # Rounding must not lead past the last weight that is not 0.
    target = min(share * totals[-1], math.nextafter(totals[-1], 0))
    place = int(totals.searchsorted(target, side="right"))
    before = totals[place - 1] if place else 0.0
    return place, float((target - before) / (totals[place] - before))
