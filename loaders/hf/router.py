"""An MoE router over a loaded matrix, replacing transformers' routers, which need a tensor."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.core.weight import FusedWeight, Weight
from qpack.loaders.torch import ops
from qpack.loaders.torch.modules import Quantized, frozen, wants_gradient
from qpack.loaders.torch.router_ops import choose_experts, router_logits
from .placeholders import Placeholders


class Router(Placeholders, Quantized):
    """Returns the router logits, and the chosen experts' weights and ids. Computes in float32.

    transformers often names this module `gate`. Elsewhere in qpack, a gate is that of a gated MLP.
    """

    bias: Tensor | None
    e_score_correction_bias: Tensor | None
    gives_ids_first = False

    def __init__(
        self, config: PreTrainedConfig, weight: Weight | FusedWeight, bias: Tensor | None
    ) -> None:
        # Not transformers' own __init__, which would allocate a matrix.
        nn.Module.__init__(self)
        self._hold(weight, torch.empty(0, dtype=torch.int8, device=weight.device))
        self.register_parameter("bias", None if bias is None else frozen(bias))
        self.register_buffer("e_score_correction_bias", None)
        self.top_k: int = config.num_experts_per_tok
        self.rule = RoutingRule(
            self.top_k,
            is_sigmoid=getattr(config, "scoring_func", None) == "sigmoid",
            normalizes=getattr(config, "norm_topk_prob", True),
            scale=getattr(config, "routed_scaling_factor", 1.0),
            groups=getattr(config, "n_group", 1),
            groups_used=getattr(config, "topk_group", 1),
        )

    def forward(self, x: Tensor, correction: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """In LFM2, the `correction` of the scores is the block's, and not the router's own."""
        x = x.reshape(-1, x.shape[-1])
        change = self.change_to("weight")
        if wants_gradient(x, self.bias):
            logits = ops.matmul(*self._stored(), x.float(), self.bias)
        else:
            logits = router_logits(*self._stored(), x, self.bias)
        if change is not None:
            logits = logits + x.float() @ change.float().T
        if correction is None:
            correction = self.e_score_correction_bias
        _, weights, ids = choose_experts(self._stored(), self.rule, logits, correction)
        return (ids, weights, logits) if self.gives_ids_first else (logits, weights, ids)

    def extra_repr(self) -> str:
        return f"{self.top_k} of {self.qpack.shape[0]}"


def router_like(
    original: Any,
    config: PreTrainedConfig,
    zero: Tensor,
    weight: Weight | FusedWeight,
    bias: Tensor | None,
) -> Router:
    """A Router to replace transformers' `original`, which is on the meta device."""
    router: Router = _derived_from(original.__class__)(config, weight, bias)
    router.hold_places_of(original, ["weight"], zero)
    # It decides between near ties, so it stays float32 whatever type transformers gave it.
    correction = getattr(original, "e_score_correction_bias", None)
    router.e_score_correction_bias = None if correction is None else correction.detach().float()
    # The order of Granite's results differs among transformers' releases. To find it, the original
    # is run once, and LFM2's would want its block's correction for that.
    original.use_expert_bias = False
    results = original.to_empty(device="cpu")(original.weight[:1])
    router.gives_ids_first = not results[0].is_floating_point()
    return router


@cache
def _derived_from(original: type) -> type:
    """A Router that subclasses `original`, as transformers records router logits by class."""
    return type(original.__name__, (Router, original), {})


def fuse_scaling_routers(model: nn.Module) -> None:
    """Make Gemma 4's routers, which scale their input and each expert, choose in one launch."""
    for module in model.modules():
        if hasattr(module, "per_expert_scale"):
            original: type = type(module)
            module.__class__ = _with_fused_choice(original)


@cache
def _with_fused_choice(original: type[nn.Module]) -> type:
    def forward(self: Any, x: Tensor) -> object:
        if not isinstance(self.proj, Quantized):
            return original.forward(self, x)
        logits = self.proj(self.norm(x) * self.scale * self.scalar_root_size)
        rule = RoutingRule(self.config.top_k_experts)
        return choose_experts(self.proj._stored(), rule, logits, None, self.per_expert_scale)

    return type(original.__name__, (original,), {"forward": forward})
