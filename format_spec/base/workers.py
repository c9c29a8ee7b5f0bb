"""Run chunk-sized jobs on a few threads, in order and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T")

# Called with the bytes done so far and the total bytes.
Progress: TypeAlias = Callable[[int, int], None]

_THREADS = min(4, os.cpu_count() or 1)
JOBS_AHEAD = _THREADS + 2


def in_order(jobs: Iterable[Callable[[], T]], ahead: int | None = None) -> Generator[T, None, None]:
    """Yield the jobs' results in order. Job i + `ahead` starts only once result i has been used."""
    if ahead is None:
        return on_threads(jobs, _THREADS, JOBS_AHEAD)
    return on_threads(jobs, ahead, ahead)


def on_threads(
    jobs: Iterable[Callable[[], T]], threads: int, ahead: int | None = None
) -> Generator[T, None, None]:
    """As `in_order`, on so many threads. With no `ahead`, all results may be held at once."""
    pending: deque[Future[T]] = deque()
    pool: _Pool[T] = _Pool(threads)
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) == (ahead if pool.has_threads else 1):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        pool.close()


@contextmanager
def in_background(job: Callable[[], T]) -> Iterator[Future[T]]:
    """Run the job beside the `with` block, or before it if the system grants no thread."""
    pool: _Pool[T] = _Pool(1)
    try:
        yield pool.submit(job)
    finally:
        pool.close()


class _Pool(Generic[T]):
    """Unlike ThreadPoolExecutor, it makes do with the threads that the system grants, even none."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[tuple[Callable[[], T], Future[T]] | None] = SimpleQueue()

    @property
    def has_threads(self) -> bool:
        return bool(self._threads)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if len(self._threads) < self._most_threads:
            self._start_thread()
        future: Future[T] = Future()
        if self._threads:
            self._queue.put((job, future))
        else:
            future.set_result(job())
        return future

    def close(self) -> None:
        """Wait for the jobs that have started."""
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._most_threads = len(self._threads)
        else:
            self._threads.append(thread)

    def _serve(self) -> None:
        while task := self._queue.get():
            _run(*task)
            # An idle thread must not keep a chunk alive.
            del task
        self._queue.put(None)


def _run(job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


class Tally:
    """Adds up finished bytes for a progress callback."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done = 0
        self._total = total
        self._progress = progress

    def add(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            self._progress(self._done, self._total)
