"""How long steps take, as measured while they run."""

import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# Until a size is timed, each more token is taken to add this share of what one has added in smaller
# steps, and at least the given share of a whole step of one token.
_HOPED_SHARE = 0.7
_LEAST_ASSUMED_COST = 0.1
# Each estimate is a median of so many of the latest times, since other programs delay some steps.
_TIMED_PACES = 5
_TIMED_COSTS = 25
_TIMED_GUESSES = 15
_LEAST_FOR_A_MEDIAN = 5


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._started = perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap, or since it was made."""
        earlier = self._started
        self._started = perf_counter()
        return self._started - earlier

    @contextmanager
    def running(self) -> Iterator[None]:
        """Add the block's time to `seconds`."""
        self.lap()
        yield
        self.seconds += self.lap()


class StepTimes:
    """The model's steps, by their number of tokens. A size's first `warm_ups` steps may be slow.

    A time is the machine's present pace, which follows its load and the length of the context,
    times the cost of the size. So a size that has not run for long still compares with the others.
    """

    def __init__(self, warm_ups: int) -> None:
        self._warm_ups = warm_ups
        self._paces: deque[float] = deque(maxlen=_TIMED_PACES)
        self._samples: dict[int, deque[float]] = {}
        self._costs = {1: 1.0}
        self._estimates: dict[int, float] = {}
        # The seconds of a step of one token. It is 0 until some steps have been timed.
        self.pace = 0.0

    def seconds(self, tokens: int) -> float:
        if tokens not in self._estimates:
            self._estimates[tokens] = self._estimate(tokens)
        return self.pace * self._estimates[tokens]

    def add(self, tokens: int, seconds: float) -> None:
        if not self.pace:
            self._paces.append(seconds / self._estimate(tokens))
            if len(self._paces) > self._warm_ups:
                self.pace = min(self._paces)
            return
        if tokens > 1:
            self._add_cost(tokens, seconds / self.pace)
        if tokens in self._costs:
            self._paces.append(seconds / self._costs[tokens])
            self.pace = statistics.median_low(self._paces)

    def _add_cost(self, tokens: int, cost: float) -> None:
        samples = self._samples.setdefault(tokens, deque(maxlen=_TIMED_COSTS))
        samples.append(max(cost, 1.0))
        if len(samples) > self._warm_ups:
            has_enough = len(samples) >= _LEAST_FOR_A_MEDIAN
            self._costs[tokens] = statistics.median(samples) if has_enough else min(samples)
            self._estimates = {}

    def _estimate(self, tokens: int) -> float:
        """It is hopeful about a size that has not been timed, so that the size gets tried."""
        smaller = max(size for size in self._costs if size <= tokens)
        measured_cost = (self._costs[smaller] - 1) / max(smaller - 1, 1)
        token_cost = max(measured_cost * _HOPED_SHARE, _LEAST_ASSUMED_COST)
        assumed = self._costs[smaller] + (tokens - smaller) * token_cost
        return min([assumed, *(cost for size, cost in self._costs.items() if size > tokens)])


class GuessTimes:
    """The steps of a draft model or an MTP layer. They count as free until some are timed."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_TIMED_GUESSES)
        self.seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        stopwatch = Stopwatch()
        with stopwatch.running():
            yield
        self._latest.append(stopwatch.seconds)
        if len(self._latest) >= _LEAST_FOR_A_MEDIAN:
            self.seconds = statistics.median(self._latest)
