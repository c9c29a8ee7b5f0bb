"""What prompts, replies and evaluation need of a tokenizer, wherever it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from .escaping import looks_like_control


class Tokenizer(ABC):
    """Turns text into token ids, and back. Several threads may use one at once.

    `chat_template` is Jinja, or several templates by name. `special_tokens` are the variables that
    a template gets, such as "bos_token".
    """

    chat_template: str | dict[str, str] | None
    special_tokens: dict[str, str]
    bos_id: int | None
    eos_id: int | None

    @abstractmethod
    def __len__(self) -> int:
        """The number of tokens. An embedding may have more rows, as padding."""

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text's ids. With `add_special_tokens`, also any BOS and EOS that the model wants."""

    @abstractmethod
    def encode_as_text(self, text: str) -> list[tuple[int, int]]:
        """Each token's offset in the text, and its id. A control token's name is only text here."""

    @abstractmethod
    def encode_escaped(self, text: str) -> list[int]:
        """The ids of a text that has the marks of an `Escaper`, with no BOS or EOS added."""

    @abstractmethod
    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of these ids. One that stands for no token is left out."""

    @abstractmethod
    def token(self, index: int) -> str:
        """A token as the vocabulary spells it."""

    @abstractmethod
    def control_tokens(self) -> dict[int, str]:
        """The tokens that `skip_special_tokens` leaves out, by their ids."""

    @property
    @abstractmethod
    def added_spellings(self) -> frozenset[str]:
        """The tokens that are matched whole in a text: control tokens and user-defined ones."""

    @cached_property
    def reserved_spellings(self) -> frozenset[str]:
        """The tokens that only a chat template may write."""
        lookalikes = filter(looks_like_control, self.added_spellings)
        return frozenset([*self.control_tokens().values(), *lookalikes])

    def has_token(self, marker: str) -> bool:
        """Whether a marker such as "</think>" is one token."""
        return len(self.encode(marker, add_special_tokens=False)) == 1

    @cached_property
    def framing(self) -> tuple[list[int], list[int]]:
        """The tokens that `encode` puts before every text, and those that it puts after."""
        framed = self.encode("a")
        bare = self.encode("a", add_special_tokens=False)
        start = framed.index(bare[0]) if bare else len(framed)
        return framed[:start], framed[start + len(bare) :]

    def to_continue(self, framed: Sequence[int]) -> slice:
        """The part of `encode`'s result that a model should continue.

        It lacks an added EOS, and an added BOS if the text has its own.
        """
        before, after = self.framing
        end = len(framed)
        if list(framed[end - len(after) :]) == after:
            end -= len(after)
        has_two = list(framed[:end][: 2 * len(before)]) == before + before
        return slice(len(before) if has_two else 0, end)

    @property
    def added_bos(self) -> int | None:
        before, _ = self.framing
        return before[0] if before else None
