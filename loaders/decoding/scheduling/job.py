"""`Job`: how far a request has come."""

from dataclasses import dataclass, field

from qpack.loaders.decoding.request import Request
from qpack.loaders.engine.caches import Sequence

# A job pauses once it is this many tokens ahead of its reader.
_MOST_UNREAD_TOKENS = 16


@dataclass(eq=False)
class Job:
    """Only the thread that runs a step changes it, but for the fields that are its reader's."""

    request: Request
    # The prompt, and then the tokens that were chosen.
    text: list[int]
    # None while it is queued. It holds a prefix of the text, and perhaps some tokens past it.
    sequence: Sequence | None = None
    # Prefill pauses at these lengths: for a checkpoint, and for prefixes that others share.
    checkpoint_at: int | None = None
    shared_lengths: set[int] = field(default_factory=set)
    # How many of the prompt's tokens have run, and how many must. None until that is known.
    prefill: tuple[int, int] | None = None
    # Whether it reuses no KV cache and drafts nothing, to learn whose fault a NaN is.
    is_isolated: bool = False
    # Whether its sampler may have chosen a token that has not joined the text.
    is_sampling: bool = False
    error: Exception | None = None

    # The reader's fields.
    read_tokens: int = 0
    is_awaited: bool = False
    is_closed: bool = False

    @property
    def running_sequence(self) -> Sequence:
        assert self.sequence is not None
        return self.sequence

    @property
    def generated_tokens(self) -> int:
        return len(self.text) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self.request.count - self.generated_tokens

    @property
    def has_ended(self) -> bool:
        if self.is_closed or self.error is not None or not self.tokens_left:
            return True
        return self.generated_tokens > 0 and self.text[-1] in self.request.stop_tokens

    @property
    def has_news(self) -> bool:
        """Whether its reader can go on without another step."""
        return self.has_ended or self.generated_tokens > self.read_tokens

    @property
    def is_paused(self) -> bool:
        return self.generated_tokens - self.read_tokens >= _MOST_UNREAD_TOKENS
