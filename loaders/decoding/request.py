"""`Request`: what a call asks of the model, once its prompt is tokenized."""

from collections.abc import Collection
from dataclasses import dataclass, field

from qpack.format_spec.base.workers import Progress
from .sampling.sampler import Sampler


@dataclass
class Usage:
    """How a request's tokens were computed, so far."""

    # The prompt's tokens that were in a KV cache already.
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for `count` tokens, or fewer if the last is in `stop_tokens`. They fit the context.

    The sampler has a state, so a request runs only once. The prompt's first `system_tokens` are
    its system prompt and tools, with which other conversations may start too.
    """

    prompt: list[int]
    count: int
    sampler: Sampler = field(default_factory=Sampler)
    stop_tokens: Collection[int] = ()
    progress: Progress | None = None
    system_tokens: int = 0
    usage: Usage = field(default_factory=Usage)
