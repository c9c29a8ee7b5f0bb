"""How long steps take, as measured while they run."""

import statistics
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# Until a size is timed, each more token is taken to add this share of what one has added in smaller
# steps, and at least the given share of a whole step of one token.
_HOPED_SHARE = 0.7
_LEAST_ASSUMED_COST = 0.1
# The weights of a new time: in the machine's speed, and at least in the cost of its size.
_SPEED_WEIGHT = 0.25
_LEAST_COST_WEIGHT = 0.1
# A time further than this factor from the expected one is mostly some other program's doing.
_LARGEST_SURPRISE = 1.3
_TIMED_GUESSES = 15
_LEAST_TIMED_GUESSES = 5


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        started = perf_counter()
        yield
        self.seconds += perf_counter() - started


class StepTimes:
    """The model's steps, by their number of tokens. The first `warm_ups` of each size do not count.

    A time is one token's, which follows the machine's load and the length of the context, times
    the cost of its size. So a size that has not run for long can still be compared with the others.
    """

    def __init__(self, warm_ups: int) -> None:
        self._warm_ups = warm_ups
        self._runs: Counter[int] = Counter()
        self._costs = {1: 1.0}
        # 0 until some step has been timed.
        self.token_seconds = 0.0

    def seconds(self, tokens: int) -> float:
        return self.token_seconds * self._cost(tokens)

    def add(self, tokens: int, seconds: float) -> None:
        self._runs[tokens] += 1
        runs = self._runs[tokens] - self._warm_ups
        if runs < 1 or seconds <= 0:
            return
        if not self.token_seconds:
            self.token_seconds = seconds / self._cost(tokens)
        if tokens not in self._costs:
            self._costs[tokens] = max(seconds / self.token_seconds, 1.0)
            return
        surprise = seconds / (self.token_seconds * self._costs[tokens])
        surprise = min(max(surprise, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        cost_weight = 0.0 if tokens == 1 else max(1 / runs, _LEAST_COST_WEIGHT)
        self._costs[tokens] = max(self._costs[tokens] * surprise**cost_weight, 1.0)
        self.token_seconds *= surprise ** ((1 - cost_weight) * _SPEED_WEIGHT)

    def _cost(self, tokens: int) -> float:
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
        if len(self._latest) >= _LEAST_TIMED_GUESSES:
            self.seconds = statistics.median(self._latest)
