"""What prompts, replies and evaluation need of a tokenizer, wherever it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property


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
    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of these ids. One that stands for no token is left out."""

    @abstractmethod
    def token(self, index: int) -> str:
        """A token as the vocabulary spells it."""

    @abstractmethod
    def control_tokens(self) -> dict[int, str]:
        """The tokens that `skip_special_tokens` leaves out, by their ids."""

    def has_token(self, marker: str) -> bool:
        """Whether a marker such as "</think>" is one token."""
        return len(self.encode(marker, add_special_tokens=False)) == 1

    @cached_property
    def added_bos(self) -> int | None:
        """The token that `encode` puts before every text, if any."""
        framed = self.encode("a")
        bare = self.encode("a", add_special_tokens=False)
        return framed[0] if framed[:1] != bare[:1] else None
