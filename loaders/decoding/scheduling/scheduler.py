"""`Scheduler`: decides which requests share each step, and which KV cache each starts from."""

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from qpack.format_spec.base.errors import DeviceError, QpackError
from qpack.loaders.decoding.drafts.speculator import Speculator
from qpack.loaders.decoding.prefix_cache import PrefixCache
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.text.prompts import UNSETTLED_TOKENS, shared_length
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.operators.base import Floats
from .job import Job
from .stepper import SHARE_BESIDE_DECODING, Stepper
from .token_stream import TokenStream

T = TypeVar("T")

# A shorter prefix is not worth a step of its own.
_LEAST_SHARED_TOKENS = 16
# Ctrl-C may keep a thread from waking the others, so they also wake by themselves.
_LONGEST_WAIT_SECONDS = 0.25


class Scheduler:
    """Up to `parallel` requests share a step, and the rest queue. Any thread may use it.

    It has no thread of its own. A reader that lacks a token runs the next step for everyone, unless
    another is doing so. With `keep_cache`, finished requests leave their sequences in a
    `PrefixCache` of `cache_bytes`.
    """

    def __init__(
        self,
        engine: Engine,
        speculator: Speculator | None,
        parallel: int,
        keep_cache: bool,
        cache_bytes: int,
    ) -> None:
        self._parallel = parallel
        self._engine = engine
        self._keeps_cache = keep_cache
        self._cache = PrefixCache(engine, cache_bytes)
        self._stepper = Stepper(engine, self._cache, speculator)
        # In the order of their arrival. Only `submit` changes it without the lock.
        self._jobs: dict[Job, weakref.ref[TokenStream]] = {}
        self._lock = threading.Lock()
        self._unlocked = threading.Condition()

    def submit(self, request: Request) -> TokenStream:
        """Queue the request. Nothing runs until some stream is read."""
        job = Job(request, list(request.prompt))
        stream = TokenStream(job, self._advance)
        # Only a step clears ended jobs away, and a request for no tokens runs none.
        if request.count:
            self._jobs[job] = weakref.ref(stream)
        return stream

    def between_steps(self, work: Callable[[], T]) -> T:
        """Lend the engine to `work`, which is called again if it runs out of memory."""
        return self._locked(partial(self._cache.making_room, work))

    def logits_by_step(self, ids: list[int]) -> Iterator[Floats]:
        """The logits after each of a new text's tokens. Requests' steps run between its own.

        A prompt that starts with the text then finds it in the cache.
        """
        engine = self._engine
        sequence = self.between_steps(engine.new_sequence)
        size = max(int(engine.step_tokens * SHARE_BESIDE_DECODING), 1)

        def step(start: int) -> Floats:
            # An attempt that ran out of memory may have left tokens behind.
            sequence.trim(start)
            tokens = ids[start : start + size]
            return engine.logits([Feed(sequence, tokens, len(tokens))])

        for start in range(0, len(ids), size):
            yield self.between_steps(partial(step, start))
            # The lock is not fair, so the requests' own readers might never get it in between.
            self._locked(self._step_for_others)
        if self._keeps_cache and ids:
            self._locked(partial(self._cache.keep, sequence))

    def close(self, close_engines: Callable[[], None]) -> None:
        """End all requests, once the step that is running has ended."""
        self._locked(partial(self._close, close_engines))

    def _close(self, close_engines: Callable[[], None]) -> None:
        for job in list(self._jobs):
            if not job.has_ended:
                job.error = QpackError("the model is closed")
        self._retire_ended()
        self._cache.clear()
        close_engines()

    def _locked(self, work: Callable[[], T]) -> T:
        try:
            with self._lock:
                return work()
        finally:
            with self._unlocked:
                self._unlocked.notify_all()

    def _advance(self, awaited: Job) -> None:
        """Run a step, or wait for the end of the one that another thread runs."""
        # A reader must not queue for the lock, since its token could come long before its turn.
        with self._unlocked:
            if self._lock.locked():
                if not awaited.has_news:
                    self._unlocked.wait(_LONGEST_WAIT_SECONDS)
                return
        self._locked(partial(self._step, awaited))

    def _step(self, awaited: Job) -> None:
        self._retire_ended()
        was_queued = awaited.sequence is None
        self._start_queued()
        # A reader whose job has just started first reports the size of its prefill.
        if awaited.has_news or (was_queued and awaited.sequence is not None):
            return
        self._step_running(awaited)

    def _step_for_others(self) -> None:
        self._retire_ended()
        self._start_queued()
        if running := self._running():
            self._step_running(running[0])

    def _step_running(self, awaited: Job) -> None:
        running = self._running()
        try:
            self._cache.making_room(partial(self._stepper.step, running))
        except (MemoryError, DeviceError) as error:
            # The job that asks the most of a step gives way, whoever's reader has run this one.
            largest = max(running, key=_demand, default=awaited)
            largest.error = error
        self._retire_ended()

    def _started(self) -> list[Job]:
        return [job for job in list(self._jobs) if job.sequence is not None]

    def _running(self) -> list[Job]:
        return [job for job in self._started() if not job.is_paused][: self._parallel]

    def _retire_ended(self) -> None:
        for job, stream in self._jobs.copy().items():
            if job.is_sampling and not job.request.sampler.is_greedy:
                job.error = QpackError("a step that this reply shared was interrupted")
            if job.has_ended or stream() is None:
                self._stepper.release(job)
                if self._keeps_cache and job.sequence is not None and job.error is None:
                    self._cache.keep(job.sequence)
                job.sequence = None
                del self._jobs[job]
        if not (self._jobs or self._keeps_cache):
            self._cache.clear()

    def _start_queued(self) -> None:
        """A paused job keeps its KV cache, so only one whose reader waits may take its place."""
        started = self._started()
        free_places = self._parallel - len(started)
        idle_places = free_places + sum(job.is_paused for job in started)
        if idle_places <= 0:
            return
        queued = [job for job in list(self._jobs) if job.sequence is None and not job.has_ended]
        awaited = [job for job in queued if job.is_awaited][:idle_places]
        others = [job for job in queued if job not in awaited]
        for job in awaited + others[: max(free_places - len(awaited), 0)]:
            try:
                self._cache.making_room(partial(self._start, job))
            except (MemoryError, DeviceError) as error:
                job.error = error

    def _start(self, job: Job) -> None:
        """The job stays queued while another one prefills a prefix that they share."""
        prompt = job.request.prompt
        # The last token always runs, since its logits are needed.
        prefix = prompt[:-1]
        sequences = {other: other.running_sequence for other in self._started()}
        reusable = self._cache.reusable_length(prefix, sequences.values())
        worth_sharing = reusable + _LEAST_SHARED_TOKENS
        longest_match = self._cache.longest_match(prefix)
        for other, sequence in sequences.items():
            shared = shared_length(other.request.prompt, prefix)
            if shared >= worth_sharing and shared > len(sequence.tokens) and not other.is_paused:
                other.shared_lengths.add(shared)
                return
            longest_match = max(longest_match, shared)
        sequence = self._cache.sequence_for(prefix, sequences.values())
        reused = len(sequence.tokens)
        if sequence.needs_checkpoint:
            # Such a sequence cannot go back, so it is saved where later prompts may branch off.
            branches = (longest_match, job.request.system_tokens)
            job.shared_lengths.update(length for length in branches if length >= worth_sharing)
            if self._keeps_cache:
                job.checkpoint_at = max(len(prompt) - UNSETTLED_TOKENS, reused)
        job.request.usage.cached_tokens = reused
        job.prefill = (0, len(prompt) - reused)
        job.sequence = sequence


def _demand(job: Job) -> tuple[int, int]:
    """The tokens that it has yet to run, and then all that they attend to."""
    return len(job.text) - len(job.running_sequence.tokens), len(job.text)
