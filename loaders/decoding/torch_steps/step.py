"""`Step`, the interface through which a Decoder runs a model's prefill and decode passes."""

from abc import ABC, abstractmethod

from torch import Tensor


class Step(ABC):
    """A model's layers with their KV cache.

    `position` counts the tokens that are in the KV cache. It is on the model's device, so that a
    CUDA graph can advance it.
    """

    position: Tensor
    # Whether some layers overwrite their history, so that `rewind` needs a checkpoint.
    needs_checkpoint = False

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many tokens the KV cache has room for."""

    @abstractmethod
    def reserve(self, length: int) -> bool:
        """Make room for `length` tokens. Returns whether that moved the KV cache in memory."""

    @abstractmethod
    def run(self, ids: Tensor, every_position: bool = False) -> Tensor:
        """Prefill a prompt, or decode one token. Returns the last hidden state, or every one.

        For one token it reads nothing back from the device, so it can be captured in a graph.
        """

    @abstractmethod
    def rewind(self, length: int) -> int:
        """Truncate the KV cache to at most `length` tokens, and return how many were kept."""

    def checkpoint(self) -> None:  # noqa: B027
        """Let `rewind` come back to this position."""
