"""An MoE router over a loaded matrix, replacing transformers' routers, which need a tensor."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qpack.loaders.core.weight import Weight
from qpack.loaders.torch import ops
from qpack.loaders.torch.modules import Quantized
from .placeholders import Placeholders

# llama.cpp's lower bound on the sum of the chosen scores: the smallest normal float16.
_LEAST_SUM = 2.0**-14


class Router(Placeholders, Quantized):
    """Returns the router logits, and the chosen experts' weights and ids. Computes in float32."""

    bias: Tensor | None
    e_score_correction_bias: Tensor | None
    gives_ids_first = False

    def __init__(self, config: Any, weight: Weight, bias: nn.Parameter | None) -> None:
        # Not transformers' own __init__, which would allocate a matrix.
        nn.Module.__init__(self)
        self._hold(weight, torch.empty(0, dtype=torch.int8, device=weight.device))
        self.register_parameter("bias", bias)
        self.register_buffer("e_score_correction_bias", None)
        self.top_k: int = config.num_experts_per_tok
        self.is_sigmoid = getattr(config, "scoring_func", None) == "sigmoid"
        self.normalizes: bool = getattr(config, "norm_topk_prob", True)
        self.scale: float = getattr(config, "routed_scaling_factor", 1.0)
        self.groups: int = getattr(config, "n_group", 1)
        self.groups_used: int = getattr(config, "topk_group", 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = ops.matmul(*self._stored(), x := x.reshape(-1, x.shape[-1]).float(), self.bias)
        if (change := self.change_to("weight")) is not None:
            logits = logits + x @ change.float().T
        weights, ids = self._choose(logits)
        if self.scale != 1:
            weights = weights * self.scale
        return (ids, weights, logits) if self.gives_ids_first else (logits, weights, ids)

    @property
    def is_plain_softmax(self) -> bool:
        """Whether the weights are just the largest probabilities, perhaps normalized."""
        is_biased = self.e_score_correction_bias is not None
        return not (self.is_sigmoid or is_biased or self.scale != 1 or self.groups > 1)

    def extra_repr(self) -> str:
        return f"{self.top_k} of {self.qpack.shape[0]}"

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        correction = self.e_score_correction_bias
        if self.normalizes and not self.is_sigmoid and correction is None:
            best, ids = logits.topk(self.top_k, sorted=False)
            return best.softmax(-1), ids
        scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(-1)
        ranks = self._in_best_groups(scores if correction is None else scores + correction)
        ids = ranks.topk(self.top_k, sorted=False).indices
        weights = scores.gather(-1, ids)
        if self.normalizes:
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=_LEAST_SUM)
        return weights, ids

    def _in_best_groups(self, ranks: Tensor) -> Tensor:
        if self.groups == self.groups_used:
            return ranks
        grouped = torch.unflatten(ranks, -1, (self.groups, -1))
        merits = grouped.topk(2).values.sum(-1)
        best = merits.topk(self.groups_used, sorted=False).indices
        penalties = torch.full_like(merits, -torch.inf).scatter(-1, best, 0.0)
        return (grouped + penalties[..., None]).flatten(-2)


def router_like(
    original: Any, config: Any, zero: Tensor, weight: Weight, bias: nn.Parameter | None
) -> Router:
    """A Router to replace transformers' `original`, which is on the meta device."""
    router: Router = _derived_from(original.__class__)(config, weight, bias)
    router.hold_places_of(original, ["weight"], zero)
    # It decides between near ties, so it stays float32 whatever type transformers gave it.
    correction = getattr(original, "e_score_correction_bias", None)
    router.e_score_correction_bias = None if correction is None else correction.detach().float()
    # The order of Granite's results differs among transformers' releases.
    results = original.to_empty(device="cpu")(original.weight[:1])
    router.gives_ids_first = not results[0].is_floating_point()
    return router


@cache
def _derived_from(original: type) -> type:
    """A Router that subclasses `original`, as transformers records router logits by class."""
    return type(original.__name__, (Router, original), {})
