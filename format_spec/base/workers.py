"""Run chunk-sized jobs on a few threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# Called with the bytes done so far and the total bytes.
Progress: TypeAlias = Callable[[int, int], None]

_THREADS = min(4, os.cpu_count() or 1)
JOBS_AHEAD = _THREADS + 2


def in_order(jobs: Iterable[Callable[[], T]], ahead: int | None = None) -> Generator[T, None, None]:
    """Yield the jobs' results in order. Job i + `ahead` starts only once result i has been used."""
    threads, ahead = (_THREADS, JOBS_AHEAD) if ahead is None else (ahead, ahead)
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) == ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Tally:
    """Adds up finished bytes for a progress callback."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done, self._total, self._progress = 0, total, progress

    def add(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            self._progress(self._done, self._total)
