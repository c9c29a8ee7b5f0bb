"""Chooses the next token from a hidden state, without synchronizing with the host."""

from typing import Any

import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.hf.finite_logits import not_finite
from qpack.loaders.torch.modules import Embedding, Linear
from .sampler import Sampler


class OutputLayer:
    """The model's output layer, and what its architecture then does to the logits."""

    def __init__(self, model: Any) -> None:
        self._model, self.linear = model, model.get_output_embeddings()
        self._divisor = getattr(model.config, "logits_scaling", None)
        self._cap = getattr(model.config, "final_logit_softcapping", None)
        suppressed = model.generation_config.suppress_tokens
        self._suppressed = torch.tensor(suppressed, device=model.device) if suppressed else None
        can_rank = type(self.linear) is Linear and self.linear.bias is None and not suppressed
        self._rows = Embedding(self.linear.qpack, torch.float32) if can_rank else None

    def choose(
        self, hidden: Tensor, sampler: Sampler | None, position: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next token, and a NaN check: a value that is finite only if the logits are."""
        if self._rows and not sampler:
            # The fused argmax writes no logits. NaN and infinity win it, so recomputing the
            # winner's logit detects them.
            token = self.linear.argmax(hidden)
            return token, (self._rows(token) * hidden).sum(-1)
        logits = self.linear(hidden)
        nan_check = logits.sum(-1, dtype=torch.float32)
        scores = self.adjust(logits) if sampler else logits
        if self._suppressed is not None:
            scores.index_fill_(-1, self._suppressed, -torch.inf)
        return sampler.choose(scores, position) if sampler else scores.argmax(-1), nan_check

    def adjust(self, logits: Tensor) -> Tensor:
        """Apply the model's logit scaling and soft cap. Neither changes the argmax."""
        logits = logits.float() / self._divisor if self._divisor else logits.float()
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    def not_finite(self) -> QpackError:
        return not_finite(self._model)
