"""`Stepper`: runs one step for some jobs, and gives each the tokens that its sampler chooses."""

import math
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.decoding.drafts.speculator import Speculator
from qpack.loaders.decoding.drafts.timing import Stopwatch
from qpack.loaders.decoding.prefix_cache import PrefixCache
from qpack.loaders.engine.engine import Choice, Engine, Feed
from qpack.loaders.engine.not_finite import are_finite
from qpack.loaders.operators.base import Floats
from .drafting import Drafting
from .job import Job

# While some job decodes, prompts get this share of the largest step, so that its stream goes on.
SHARE_BESIDE_DECODING = 1 / 8


class _Lookahead(NamedTuple):
    """A job that a GPU decodes by itself, a step ahead of the host."""

    job: Job
    choices: Generator[Choice, bool | None, None]
    # The GPU works while the host does, so a step lasts from one choice to the next.
    stopwatch: Stopwatch


class Stepper:
    """A step may be interrupted at any point. The next one then trims what it left behind."""

    def __init__(self, engine: Engine, cache: PrefixCache, speculator: Speculator | None) -> None:
        self._engine = engine
        self._cache = cache
        self._drafting = Drafting(engine, speculator)
        self._lookahead: _Lookahead | None = None

    def step(self, jobs: list[Job]) -> None:
        if self._lookahead is not None:
            self._continue_lookahead(self._lookahead, jobs)
            return
        feeds = self._feeds([job for job in jobs if self._prepare(job)])
        all_decode = bool(feeds) and all(map(_is_decoding, feeds))
        if all_decode:
            feeds = self._drafting.add_to(feeds)
            if self._can_look_ahead(feeds):
                self._begin_lookahead(*feeds)
                return
        seconds = self._run(feeds)
        if all_decode:
            self._drafting.note_step(sum(len(feed.tokens) for feed in feeds.values()), seconds)

    def release(self, job: Job) -> None:
        """The job has ended."""
        self._drafting.release(job)
        if self._lookahead is not None and self._lookahead.job is job:
            self._lookahead = None

    def _prepare(self, job: Job) -> bool:
        """Save what is due at the length that its sequence has reached. False if the job fails."""
        if job.has_ended:
            return False
        sequence = job.running_sequence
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
            room = int(room * SHARE_BESIDE_DECODING)
        for index, job in enumerate(prefilling):
            share = max(room // (len(prefilling) - index), 1)
            counts[job] = min(counts[job], share)
            room -= counts[job]
        feeds = {}
        for job, count in counts.items():
            sequence = job.running_sequence
            end = len(sequence.tokens) + count
            wanted = 1 if end == len(job.text) else 0
            if self._reserve(job, count):
                feeds[job] = Feed(sequence, job.text[end - count : end], wanted)
        return feeds

    def _reserve(self, job: Job, count: int) -> bool:
        """Grow its KV cache before the step, so that it fails alone if there is no memory."""
        try:
            self._cache.making_room(partial(job.running_sequence.reserve, count))
        except (MemoryError, DeviceError) as error:
            job.error = error
        return job.error is None

    def _run(self, feeds: dict[Job, Feed]) -> float:
        """It returns the seconds that depend on the step's size, which sampling's do not."""
        engine = self._engine
        starts = [len(feed.sequence.tokens) for feed in feeds.values()]
        stopwatch = Stopwatch()
        with stopwatch:
            results = engine.step(list(feeds.values()), with_hidden=engine.mtp is not None)
        for (job, feed), start, result in zip(feeds.items(), starts, results, strict=True):
            _note_prefill(job)
            self._verify(job, feed, result.logits)
            with stopwatch:
                end = engine.rollback.trim(feed.sequence, len(job.text) - 1)
            if end > start and not job.has_ended:
                hidden = None if result.hidden is None else result.hidden[: end - start]
                self._drafting.follow(job, hidden, end)
        return stopwatch.seconds

    def _verify(self, job: Job, feed: Feed, logits: Floats) -> None:
        """A row of logits counts only if the sampler has itself chosen each token before it."""
        usage = job.request.usage
        usage.drafted_tokens += len(feed.draft)
        for place, row in enumerate(logits):
            if not self._choose(job, row) or feed.draft[place : place + 1] != job.text[-1:]:
                return
            usage.accepted_tokens += 1
            if job.has_ended:
                return

    def _choose(self, job: Job, logits: Floats) -> bool:
        """Whether a token has joined the text."""
        if not are_finite(logits):
            self._refuse(job)
            return False
        job.is_sampling = True
        try:
            job.text.append(job.request.sampler.choose(logits))
        except Exception as error:
            job.error = error
        job.is_sampling = False
        return job.error is None

    def _refuse(self, job: Job) -> None:
        """A NaN spreads to earlier tokens of its step, so it may be a draft's or another text's."""
        usage = job.request.usage
        if job.is_isolated or not (usage.cached_tokens or usage.drafted_tokens):
            job.error = self._engine.not_finite()
        else:
            job.running_sequence.trim(0)
            job.is_isolated = True

    def _can_look_ahead(self, feeds: dict[Job, Feed]) -> bool:
        """A GPU finds the likeliest token itself, and so need not wait for the host."""
        if len(feeds) != 1 or self._engine.weights.report.arch is None:
            return False
        (job,) = feeds
        is_plain = job.request.sampler.is_greedy and not feeds[job].draft
        return is_plain and job.generated_tokens > 0 and self._drafting.allows_lookahead(job)

    def _begin_lookahead(self, job: Job) -> None:
        suppressed = job.request.sampler.suppressed
        sequence = job.running_sequence
        choices = self._engine.greedy_choices(sequence, job.text[-1], job.tokens_left, suppressed)
        # The first choice starts two steps.
        if self._reserve(job, min(job.tokens_left, 2)) and self._take(job, next(choices)):
            self._lookahead = _Lookahead(job, choices, Stopwatch())

    def _continue_lookahead(self, lookahead: _Lookahead, jobs: list[Job]) -> None:
        """If a draft or another job wants a step, this only takes the choice that is under way."""
        job = lookahead.job
        self._lookahead = None
        goes_on = jobs == [job] and not self._drafting.plan(jobs)
        if not self._reserve(job, min(job.tokens_left - 1, 1)):
            return
        if self._take(job, lookahead.choices.send(not goes_on)) and goes_on:
            self._drafting.note_step(1, lookahead.stopwatch.lap())
            self._lookahead = lookahead

    def _take(self, job: Job, choice: Choice) -> bool:
        if not math.isfinite(choice.logit):
            self._refuse(job)
            return False
        job.text.append(choice.token)
        return True


def _is_decoding(job: Job) -> bool:
    return len(job.running_sequence.tokens) == len(job.text) - 1


def _tokens_before_pause(job: Job) -> int:
    length = len(job.running_sequence.tokens)
    pauses = [len(job.text), job.checkpoint_at or 0, *job.shared_lengths]
    return min(pause for pause in pauses if pause > length) - length


def _note_prefill(job: Job) -> None:
    assert job.prefill is not None
    _, total = job.prefill
    left = max(len(job.request.prompt) - len(job.running_sequence.tokens), 0)
    job.prefill = (total - left, total)
