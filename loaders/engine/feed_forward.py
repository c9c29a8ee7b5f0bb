"""The half of a layer that takes each token alone: an MLP, a mixture of experts, or both."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.models.model_config import GateCaps, ModelConfig
from qpack.loaders.operators.base import Floats, Ids
from qpack.loaders.operators.elementwise import Dot, Norm, Normalize, Pointwise
from qpack.loaders.operators.matmul import Linear, Matmul, RoutedMatmul
from qpack.loaders.operators.moe import Route, Router, SumExperts, SumWithShared
from .recorder import Recorder
from .tensors import Tensors


@dataclass(frozen=True, eq=False)
class Residual:
    """How a result joins the hidden state: hidden += norm(result) * scale, with either of them.

    The sum is then multiplied by `output_scale`, which needs a norm.
    """

    norm: Norm | None = None
    scale: float = 1.0
    output_scale: float = 1.0

    def add_product(self, step: Recorder, linear: Linear, x: Floats, hidden: Floats) -> None:
        if self.norm is None:
            step.add(Matmul(linear, x, hidden, scale=self.scale, residual=hidden))
        else:
            self.add_normalized(step, step.project(linear, x), hidden)

    def add_normalized(self, step: Recorder, result: Floats, hidden: Floats) -> None:
        assert self.norm is not None
        step.add(Normalize(result, self.norm, hidden, hidden, self.output_scale))


class Mlp:
    """`suffix` ends its tensors' names: "_shexp" for a shared expert."""

    def __init__(self, config: ModelConfig, tensors: Tensors, suffix: str = "") -> None:
        self._config = config
        self._up = tensors.linear(*tensors.present(f"ffn_gate{suffix}", f"ffn_up{suffix}"))
        self.down = tensors.linear(f"ffn_down{suffix}")

    def expand(self, step: Recorder, x: Floats, norm: Norm | None = None) -> Floats:
        """The input of `down`."""
        if self._config.is_gated:
            return step.project(self._up, x, norm, self._config.activation)
        inner = step.project(self._up, x, norm)
        step.add(Pointwise(inner, inner, self._config.activation))
        return inner


class Experts:
    """A `router` with a norm of its own reads the hidden states, and not the experts' input."""

    def __init__(
        self,
        config: ModelConfig,
        rule: RoutingRule,
        tensors: Tensors,
        router: Linear,
        router_norm: Norm | None = None,
        has_trained_scales: bool = False,
    ) -> None:
        self._rule = rule
        self._router = router
        self._router_norm = router_norm
        self._gate = config.expert_gate
        self._caps = config.expert_caps
        self._least_sum = config.least_routing_sum
        self._correction = tensors.optional_values("exp_probs_b.bias")
        inputs = tensors.present("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        self._up = tensors.linear(*inputs, dimensions=3)
        down = tensors.linear("ffn_down_exps", dimensions=3)
        self._down = replace(down, has_trained_scales=has_trained_scales)

    def terms(self, step: Recorder, hidden: Floats, norm: Norm | None, x: Floats) -> Floats:
        """The weighted results of each token's experts, shaped [token, expert, width].

        `x` gets their input, which is norm(hidden). Without a norm, it must be `hidden`.
        """
        pairs = (len(x), self._rule.chosen)
        logits = step.buffer(len(x), self._router.output_size(), dtype=np.float32)
        ids = step.buffer(*pairs, dtype=np.int64)
        weights = step.buffer(*pairs, dtype=np.float32)
        scored = x if self._router_norm is None else hidden
        scoring = Matmul(self._router, scored, logits, self._router_norm)
        route = Route(logits, self._rule, ids, weights, self._correction, self._least_sum)
        step.add(Router(None if norm is None else Normalize(hidden, norm, x), scoring, route))
        inner = step.buffer(*pairs, self._up.output_size(self._gate))
        if self._caps is None:
            step.add(RoutedMatmul(self._up, x, ids, inner, self._gate))
        else:
            self._expand_with_caps(step, x, ids, inner, self._caps)
        terms = step.buffer(*pairs, self._down.output_size())
        step.add(RoutedMatmul(self._down, inner, ids, terms, weights=weights))
        return terms

    def _expand_with_caps(
        self, step: Recorder, x: Floats, ids: Ids, inner: Floats, caps: GateCaps
    ) -> None:
        """SwiGLU, but for a soft cap on each factor other than the sigmoid."""
        with step.temporaries():
            product = step.buffer(*ids.shape, self._up.output_size())
            step.add(RoutedMatmul(self._up, x, ids, product))
            gate, up = np.split(product, 2, 2)
            step.add(Pointwise(up, inner, "tanh", scale=caps.up, input_scale=1 / caps.up))
            step.add(Pointwise(gate, inner, "tanh", inner, caps.gate, input_scale=1 / caps.gate))
            step.add(Pointwise(gate, inner, "sigmoid", inner))


class FeedForward(ABC):
    @abstractmethod
    def add_to(self, step: Recorder, hidden: Floats, norm: Norm, residual: Residual) -> None:
        """Record the feed-forward of norm(hidden), and its addition to `hidden`."""

    @abstractmethod
    def result(self, step: Recorder, hidden: Floats, norm: Norm | None) -> Floats:
        """Record only the feed-forward, into a new buffer."""


class Dense(FeedForward):
    def __init__(self, config: ModelConfig, tensors: Tensors) -> None:
        self._mlp = Mlp(config, tensors)

    def add_to(self, step: Recorder, hidden: Floats, norm: Norm, residual: Residual) -> None:
        residual.add_product(step, self._mlp.down, self._mlp.expand(step, hidden, norm), hidden)

    def result(self, step: Recorder, hidden: Floats, norm: Norm | None) -> Floats:
        return step.project(self._mlp.down, self._mlp.expand(step, hidden, norm))


class Moe(FeedForward):
    """Routed experts, and perhaps a shared one, which may have a gate of its own."""

    def __init__(self, config: ModelConfig, rule: RoutingRule, tensors: Tensors) -> None:
        self._experts = Experts(config, rule, tensors, tensors.linear("ffn_gate_inp"))
        self._shared = Mlp(config, tensors, "_shexp") if tensors.present("ffn_up_shexp") else None
        self._shared_gate = tensors.optional_values("ffn_gate_inp_shexp.weight")

    def add_to(self, step: Recorder, hidden: Floats, norm: Norm, residual: Residual) -> None:
        self._sum_into(step, hidden, norm, hidden, residual)

    def result(self, step: Recorder, hidden: Floats, norm: Norm | None) -> Floats:
        out = step.buffer(*hidden.shape)
        with step.temporaries():
            self._sum_into(step, hidden, norm, out, Residual())
        return out

    def _sum_into(
        self, step: Recorder, hidden: Floats, norm: Norm | None, out: Floats, residual: Residual
    ) -> None:
        """If `out` is `hidden`, the sum is added to it."""
        x = hidden if norm is None else step.buffer(*hidden.shape)
        terms = self._experts.terms(step, hidden, norm, x)
        routed = SumExperts(terms, out, residual.scale, residual=hidden if out is hidden else None)
        if self._shared is None:
            step.add(routed)
        elif self._shared_gate is None:
            step.add(routed)
            residual.add_product(step, self._shared.down, self._shared.expand(step, x), out)
        else:
            shared = step.project(self._shared.down, self._shared.expand(step, x))
            gate = Dot(x, self._shared_gate, step.buffer(len(x), 1))
            step.add(SumWithShared(routed, gate, shared))


class DenseBesideMoe(FeedForward):
    """Gemma 4's: an MLP and routed experts, each between norms of its own, and then their sum."""

    def __init__(self, config: ModelConfig, rule: RoutingRule, tensors: Tensors) -> None:
        self._mlp = Mlp(config, tensors)
        self._after_mlp = tensors.norm("post_ffw_norm_1")
        # The router's `scale` is not a second scale, but the weights of its own norm.
        router_weights = tensors.values("ffn_gate_inp.scale") / math.sqrt(config.width)
        router_norm = Norm(router_weights, config.norm_epsilon)
        router_bias = tensors.optional_values("ffn_gate_inp.bias")
        router_bias = None if router_bias is None else router_bias[None]
        router = Linear(tensors.matrix("ffn_gate_inp"), router_bias)
        self._before_experts = tensors.norm("pre_ffw_norm_2")
        self._experts = Experts(config, rule, tensors, router, router_norm, has_trained_scales=True)
        self._after_experts = tensors.norm("post_ffw_norm_2")

    def add_to(self, step: Recorder, hidden: Floats, norm: Norm, residual: Residual) -> None:
        residual.add_normalized(step, self.result(step, hidden, norm), hidden)

    def result(self, step: Recorder, hidden: Floats, norm: Norm | None) -> Floats:
        total = step.buffer(*hidden.shape)
        with step.temporaries():
            terms = self._experts.terms(step, hidden, self._before_experts, total)
            step.add(SumExperts(terms, total))
        step.add(Normalize(total, self._after_experts, total))
        inner = self._mlp.expand(step, hidden, norm)
        Residual(self._after_mlp).add_product(step, self._mlp.down, inner, total)
        return total


def feed_forward_of(config: ModelConfig, tensors: Tensors) -> FeedForward:
    if config.routing is None or not tensors.present("ffn_gate_inp"):
        return Dense(config, tensors)
    if tensors.present("ffn_down"):
        return DenseBesideMoe(config, config.routing, tensors)
    return Moe(config, config.routing, tensors)
