"""`Stepper`: runs one step for some jobs, and gives each the tokens that its sampler chooses."""

import math
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import numpy as np

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.engine import Choice, Engine, Feed
from qpack.loaders.operators.base import Floats
from .job import Job
from .prefix_cache import PrefixCache

# While some job decodes, prompts get this share of the largest step, so that its stream goes on.
_SHARE_BESIDE_DECODING = 1 / 8


class _Lookahead(NamedTuple):
    """A job that a GPU decodes by itself, a step ahead of the host."""

    job: Job
    choices: Generator[Choice, bool | None, None]


class Stepper:
    """A step may be interrupted at any point. The next one then trims what it left behind."""

    def __init__(self, engine: Engine, cache: PrefixCache) -> None:
        self._engine = engine
        self._cache = cache
        self._lookahead: _Lookahead | None = None

    def step(self, jobs: list[Job]) -> None:
        if self._lookahead is not None:
            self._continue_lookahead(self._lookahead, jobs)
            return
        feeds = self._feeds([job for job in jobs if self._prepare(job)])
        if self._can_look_ahead(feeds):
            self._begin_lookahead(*feeds)
            return
        logits = iter(self._engine.logits(feeds.values()))
        for job, feed in feeds.items():
            _note_prefill(job, feed.sequence)
            if feed.wanted:
                self._choose(job, next(logits))

    def release(self, job: Job) -> None:
        """The job has ended."""
        if self._lookahead is not None and self._lookahead.job is job:
            self._lookahead = None

    def _prepare(self, job: Job) -> bool:
        """Save what is due at the length that its sequence has reached. False if the job fails."""
        if job.has_ended:
            return False
        sequence = _sequence_of(job)
        length = sequence.trim(len(job.text) - 1)
        try:
            if length == job.checkpoint_at:
                self._cache.making_room(sequence.checkpoint)
                job.checkpoint_at = None
            if length in job.shared_lengths:
                prefix = self._cache.making_room(partial(sequence.fork, length))
                self._cache.keep(prefix, is_shared=True)
                job.shared_lengths.remove(length)
        except (MemoryError, DeviceError) as error:
            job.error = error
        return job.error is None

    def _feeds(self, jobs: list[Job]) -> dict[Job, Feed]:
        """Prompts share a step evenly, so that a short one does not wait for a long one."""
        counts = {job: _tokens_before_pause(job) for job in jobs}
        prefilling = sorted((job for job in jobs if not _is_decoding(job)), key=counts.__getitem__)
        room = self._engine.step_tokens
        if len(prefilling) < len(jobs):
            room = int(room * _SHARE_BESIDE_DECODING)
        for index, job in enumerate(prefilling):
            share = max(room // (len(prefilling) - index), 1)
            counts[job] = min(counts[job], share)
            room -= counts[job]
        feeds = {}
        for job, count in counts.items():
            sequence = _sequence_of(job)
            end = len(sequence.tokens) + count
            wanted = 1 if end == len(job.text) else 0
            if self._reserve(job, count):
                feeds[job] = Feed(sequence, job.text[end - count : end], wanted)
        return feeds

    def _reserve(self, job: Job, count: int) -> bool:
        """Grow its KV cache before the step, so that it fails alone if there is no memory."""
        try:
            self._cache.making_room(partial(_sequence_of(job).reserve, count))
        except (MemoryError, DeviceError) as error:
            job.error = error
        return job.error is None

    def _choose(self, job: Job, logits: Floats) -> None:
        if not np.isfinite(logits).all():
            self._refuse(job)
            return
        job.is_sampling = True
        try:
            job.text.append(job.request.sampler.choose(logits))
        except Exception as error:
            job.error = error
        job.is_sampling = False

    def _refuse(self, job: Job) -> None:
        """A NaN spreads to all of its step's tokens, so a reused prefix may have another text's."""
        if job.is_isolated or not job.request.usage.cached_tokens:
            job.error = self._engine.not_finite()
        else:
            _sequence_of(job).trim(0)
            job.is_isolated = True

    def _can_look_ahead(self, feeds: dict[Job, Feed]) -> bool:
        """A GPU finds the likeliest token itself, and so need not wait for the host."""
        if len(feeds) != 1 or self._engine.weights.report.arch is None:
            return False
        (job,) = feeds
        return job.request.sampler.is_greedy and job.generated_tokens > 0 and _is_decoding(job)

    def _begin_lookahead(self, job: Job) -> None:
        suppressed = job.request.sampler.suppressed
        sequence = _sequence_of(job)
        choices = self._engine.greedy_choices(sequence, job.text[-1], job.tokens_left, suppressed)
        # The first choice starts two steps.
        if self._reserve(job, min(job.tokens_left, 2)) and self._take(job, next(choices)):
            self._lookahead = _Lookahead(job, choices)

    def _continue_lookahead(self, lookahead: _Lookahead, jobs: list[Job]) -> None:
        """If others want to share steps, this takes the choice that is under way, and no more."""
        job = lookahead.job
        self._lookahead = None
        goes_on = jobs == [job]
        if not self._reserve(job, min(job.tokens_left - 1, 1)):
            return
        if self._take(job, lookahead.choices.send(not goes_on)) and goes_on:
            self._lookahead = lookahead

    def _take(self, job: Job, choice: Choice) -> bool:
        if not math.isfinite(choice.logit):
            self._refuse(job)
            return False
        job.text.append(choice.token)
        return True


def _sequence_of(job: Job) -> Sequence:
    assert job.sequence is not None
    return job.sequence


def _is_decoding(job: Job) -> bool:
    return len(_sequence_of(job).tokens) == len(job.text) - 1


def _tokens_before_pause(job: Job) -> int:
    length = len(_sequence_of(job).tokens)
    pauses = [len(job.text), job.checkpoint_at or 0, *job.shared_lengths]
    return min(pause for pause in pauses if pause > length) - length


def _note_prefill(job: Job, sequence: Sequence) -> None:
    assert job.prefill is not None
    _, total = job.prefill
    left = max(len(job.request.prompt) - len(sequence.tokens), 0)
    job.prefill = (total - left, total)
