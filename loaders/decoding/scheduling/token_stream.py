"""`TokenStream`: the reader's end of a request."""

from collections.abc import Callable, Iterator

from qpack.loaders.decoding.memory_errors import explaining_memory_errors
from .job import Job


class TokenStream(Iterator[int]):
    """A request's tokens. Closing or dropping it ends the request, and so does any exception."""

    def __init__(self, job: Job, advance: Callable[[Job], None]) -> None:
        self._job = job
        self._advance = advance
        self._reported_tokens: int | None = None

    def __next__(self) -> int:
        job = self._job
        try:
            if not job.is_closed:
                self._wait()
            if job.is_closed or job.read_tokens == job.generated_tokens:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        job.read_tokens += 1
        return job.text[len(job.request.prompt) + job.read_tokens - 1]

    def close(self) -> None:
        """Any thread may call it. A reader that is waiting then gets no more tokens."""
        self._job.is_closed = True

    def _wait(self) -> None:
        job = self._job
        with explaining_memory_errors():
            job.is_awaited = True
            while not job.has_news:
                self._report_progress()
                self._advance(job)
            job.is_awaited = False
            self._report_progress()
            if job.error is not None and job.read_tokens == job.generated_tokens:
                raise job.error

    def _report_progress(self) -> None:
        """In the reader's own thread, whichever thread has run the steps."""
        progress = self._job.request.progress
        if progress is None or self._job.prefill is None:
            return
        done, total = self._job.prefill
        if self._reported_tokens is None:
            self._reported_tokens = 0
            progress(0, total)
        if done > self._reported_tokens:
            self._reported_tokens = done
            progress(done, total)
