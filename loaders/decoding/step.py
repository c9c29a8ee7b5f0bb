"""What a decoder asks of a model: run some tokens after those that are in its KV cache."""

from abc import ABC, abstractmethod

from torch import Tensor


class Step(ABC):
    """A model's layers with their KV cache.

    `position` counts the tokens that are in the cache. It is on the model's device, so that a CUDA
    graph can advance it.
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
        """Make room for `length` tokens. Says whether that moved the KV cache in memory."""

    @abstractmethod
    def run(self, ids: Tensor, every_position: bool = False) -> Tensor:
        """Prefill a prompt, or decode one token. Gives the last hidden state, or those of all.

        For one token it reads nothing back from the device, so it can be captured in a graph.
        """

    @abstractmethod
    def rewind(self, length: int) -> int:
        """Keep as many of the first `length` tokens as can be kept, and say how many."""

    def checkpoint(self) -> None:  # noqa: B027
        """Let `rewind` come back to this position."""
