"""How long steps take, as measured while they run."""

import math
import statistics
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# Until a size is timed, each more token is taken to add this share of what one has added in smaller
# steps, and at least the given share of a whole step of one token.
_HOPED_SHARE = 0.85
_LEAST_ASSUMED_COST = 0.1
# Each estimate is a median of so many of the latest times, since other programs delay some steps.
_TIMED_PACES = 5
_TIMED_COSTS = 9
_TIMED_GUESSES = 15
_LEAST_FOR_A_MEDIAN = 5
# A size that was timed at a bad moment would never run again. So its cost is trusted only for this
# many steps after its last run, for each of its samples.
_TRUSTED_STEPS = 16


class Stopwatch:
    """A `with` block adds its time to `seconds`."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._started = perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap, or since it was made."""
        earlier = self._started
        self._started = perf_counter()
        return self._started - earlier

    def __enter__(self) -> None:
        self.lap()

    def __exit__(self, *_: object) -> None:
        self.seconds += self.lap()


class StepTimes:
    """The model's steps, by their number of tokens. A size's first `warm_ups` steps may be slow.

    A time is the machine's present pace, which follows its load and the length of the context,
    times the cost of the size. So a size that has not run for long still compares with the others.
    """

    def __init__(self, warm_ups: int) -> None:
        self._warm_ups = warm_ups
        self._runs: Counter[int] = Counter()
        self._paces: deque[float] = deque(maxlen=_TIMED_PACES)
        self._samples: dict[int, deque[float]] = {}
        self._costs = {1: 1.0}
        # The steps that have been timed, and how many of them each size's cost is trusted until.
        self._steps = 0
        self._trusted_until = {1: math.inf}
        self._last_size = 0
        # The seconds of a step of one token. It is 0 until a step has been timed.
        self.pace = 0.0

    @property
    def largest_timed(self) -> int:
        return max(self._costs)

    def seconds(self, sizes: list[int]) -> dict[int, float]:
        """It is hopeful about a size whose cost is not trusted, so that the size gets tried."""
        trusted = sorted(size for size, end in self._trusted_until.items() if end > self._steps)
        seconds = {}
        # No step takes longer than a larger one.
        cost = math.inf
        for size in sorted(sizes, reverse=True):
            smaller = trusted[bisect_right(trusted, size) - 1]
            cost = min(cost, self._costs.get(size, cost), self._hoped_cost(size, smaller))
            seconds[size] = self.pace * cost
        return dict(sorted(seconds.items()))

    def add(self, tokens: int, seconds: float) -> None:
        self._runs[tokens] += 1
        if self._runs[tokens] <= self._warm_ups:
            return
        self._steps += 1
        if tokens > 1:
            self._update_cost(tokens, seconds)
        self._last_size = tokens
        self._paces.append(seconds / self._costs[tokens])
        self.pace = statistics.median_low(self._paces)

    def _update_cost(self, tokens: int, seconds: float) -> None:
        """Only a change of size tells a cost. Later steps would just confirm any error in it."""
        samples = self._samples.setdefault(tokens, deque(maxlen=_TIMED_COSTS))
        if tokens != self._last_size:
            cost = seconds / self.pace if self.pace else self._hoped_cost(tokens, 1)
            samples.append(max(cost, 1.0))
            self._costs[tokens] = statistics.median_low(samples)
        self._trusted_until[tokens] = self._steps + _TRUSTED_STEPS * len(samples)

    def _hoped_cost(self, tokens: int, smaller: int) -> float:
        measured_cost = (self._costs[smaller] - 1) / max(smaller - 1, 1)
        token_cost = max(measured_cost * _HOPED_SHARE, _LEAST_ASSUMED_COST)
        return self._costs[smaller] + (tokens - smaller) * token_cost


class GuessTimes:
    """The steps of a draft model or an MTP layer. They count as free until some are timed."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_TIMED_GUESSES)
        self.seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        stopwatch = Stopwatch()
        with stopwatch:
            yield
        self._latest.append(stopwatch.seconds)
        if len(self._latest) >= _LEAST_FOR_A_MEDIAN:
            self.seconds = statistics.median(self._latest)
