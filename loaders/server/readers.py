"""`Readers`: the threads that read choices from the model, and the queue for them."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus

from . import limits
from .choices import Choice, Delta
from .errors import ApiError

# A request's deltas, or what has ended it.
Inbox = asyncio.Queue[Delta | Exception]


class Readers:
    """Up to `parallel` choices run, and share the model's steps. Only the event loop uses this."""

    def __init__(self, parallel: int) -> None:
        self._threads = ThreadPoolExecutor(parallel, "reader")
        self._free_threads = asyncio.Semaphore(parallel)
        self._free_places = parallel + limits.QUEUED_CHOICES
        self._inboxes: set[Inbox] = set()
        self._is_stopping = False

    @contextmanager
    def holding_places(self, count: int) -> Iterator[None]:
        if self._is_stopping:
            raise _stopping()
        if count > self._free_places:
            message = f"the queue is at its limit of {limits.QUEUED_CHOICES}; try again later"
            raise ApiError(message, status=HTTPStatus.TOO_MANY_REQUESTS)
        self._free_places -= count
        try:
            yield
        finally:
            self._free_places += count

    @contextmanager
    def reading(self, choices: list[Choice], is_streamed: bool) -> Iterator[Inbox]:
        """Leaving the block cancels those that have not finished."""
        inbox: Inbox = asyncio.Queue()
        with self.holding_places(len(choices)):
            tasks = [
                asyncio.create_task(self._read(choice, inbox, is_streamed)) for choice in choices
            ]
            self._inboxes.add(inbox)
            try:
                yield inbox
            finally:
                self._inboxes.remove(inbox)
                for choice, task in zip(choices, tasks, strict=True):
                    choice.cancel()
                    task.cancel()

    def stop(self) -> None:
        """End every request with an error, without waiting for the step that is running."""
        self._is_stopping = True
        for inbox in self._inboxes:
            inbox.put_nowait(_stopping())

    async def _read(self, choice: Choice, inbox: Inbox, is_streamed: bool) -> None:
        loop = asyncio.get_running_loop()

        def post(delta: Delta) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, delta)

        try:
            # A choice that is cancelled leaves this queue at once. It would stay in the executor's.
            async with self._free_threads:
                await loop.run_in_executor(self._threads, choice.read, post, is_streamed)
        except Exception as error:
            inbox.put_nowait(error)


def _stopping() -> ApiError:
    return ApiError("the server is shutting down", status=HTTPStatus.SERVICE_UNAVAILABLE)
