"""`Mixer`: the half of a layer in which tokens meet."""

from abc import ABC, abstractmethod

from qpack.loaders.engine.recorder import Recorder, Tokens
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.elementwise import Norm
from qpack.loaders.operators.matmul import Linear


class Mixer(ABC):
    # The projection of `mix`'s result back to the model's width.
    output: Linear
    # Whether later tokens read something that it computes for this one.
    writes_cache = True

    @abstractmethod
    def mix(self, step: Recorder, tokens: Tokens, hidden: Floats, norm: Norm | None) -> Floats:
        """Record the mixing of norm(hidden). The result is contiguous, with a row for a token."""
