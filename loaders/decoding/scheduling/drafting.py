"""`Drafting`: the drafts of the jobs that are running."""

from contextlib import suppress

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.decoding.drafts.draft import Draft
from qpack.loaders.decoding.drafts.speculator import Speculator
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.operators.base import Floats
from .job import Job


class Drafting:
    """With no `speculator`, nothing is drafted. A draft that finds no memory is left out."""

    def __init__(self, engine: Engine, speculator: Speculator | None) -> None:
        self._engine = engine
        self._speculator = speculator
        self._drafts: dict[Job, Draft] = {}

    def add_to(self, feeds: dict[Job, Feed]) -> dict[Job, Feed]:
        """These feeds, of one token each, with the drafts that pay."""
        planned = self.plan(list(feeds))
        with suppress(MemoryError, DeviceError):
            for job, tokens in planned.items():
                feeds[job].sequence.reserve(1 + len(tokens))
            if planned:
                self._engine.rollback.reserve(len(planned))
            return feeds | {job: feeds[job].with_draft(tokens) for job, tokens in planned.items()}
        return feeds

    def plan(self, jobs: list[Job]) -> dict[Job, list[int]]:
        if self._speculator is None or any(job.is_isolated for job in jobs):
            return {}
        drafts = {self._draft_of(job, self._speculator): job for job in jobs}
        # The token after a draft is chosen too, so it must have room.
        rooms = {draft: job.tokens_left - 1 for draft, job in drafts.items()}
        with suppress(MemoryError, DeviceError):
            planned = self._speculator.plan(rooms, self._engine.step_tokens)
            return {drafts[draft]: tokens for draft, tokens in planned.items()}
        return {}

    def allows_lookahead(self, job: Job) -> bool:
        """Whether its next steps will probably neither have drafts nor need the host."""
        is_model_busy = job in self._drafts and self._drafts[job].has_asked_model
        return self._engine.mtp is None and not is_model_busy

    def note_step(self, tokens: int, seconds: float) -> None:
        """A step in which all jobs decoded has taken this long."""
        if self._speculator is not None:
            self._speculator.times.add(tokens, seconds)

    def follow(self, job: Job, hidden: Floats | None, end: int) -> None:
        """As `Drafter.follow`."""
        if self._speculator is None:
            return
        model = self._draft_of(job, self._speculator).model
        if model is not None:
            with suppress(MemoryError, DeviceError):
                model.follow(job.text, hidden, end)

    def release(self, job: Job) -> None:
        draft = self._drafts.pop(job, None)
        if draft is not None and draft.model is not None:
            draft.model.close()

    def _draft_of(self, job: Job, speculator: Speculator) -> Draft:
        if job not in self._drafts:
            is_greedy = job.request.sampler.is_greedy
            self._drafts[job] = speculator.new_draft(job.text, job.running_sequence, is_greedy)
        return self._drafts[job]
