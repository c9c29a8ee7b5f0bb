"""torch modules for MoE layers, over quantized expert weights."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.core.arrays import describe
from qpack.loaders.core.multiplier import check_routed_input
from qpack.loaders.core.weight import FusedWeight, Weight, members_of
from . import fused_ops
from .modules import Quantized, autocast, bias_for, check_torch_reaches, paths_of, wants_gradient
from .parallel import checked_group, sum_gradients, sum_values
from .routed_ops import routed_matmul


class RoutedLinear(Quantized):
    """Multiplies `x` by the experts that the ids select. Ids are global, across all shards."""

    bias: Tensor | None

    def __init__(self, stack: Weight | FusedWeight, bias: Tensor | Weight | None = None) -> None:
        super().__init__()
        _, self.out_features, self.in_features = _experts_shape(stack)
        first = members_of(stack)[0]
        is_whole = len(first._selection.placement.tensor.shape) > 3
        self._first = first.experts.start
        self._total = first.shape[0] if is_whole else first._selection.placement.part.source.experts
        self._hold(stack, torch.empty(0, dtype=torch.int8, device=stack.device))
        self.register_parameter("bias", None if bias is None else bias_for(stack, bias))

    def forward(
        self, x: Tensor, experts: Tensor, gate: str | None = None, factors: Tensor | None = None
    ) -> Tensor:
        """Multiply, then apply `gate` and the routing `factors`, fused unless under autograd."""
        check_routed_input(self.qpack.name, self.in_features, x, experts)
        arguments = (*self._stored(), autocast(x), experts, self._first, self._total, self.bias)
        if not wants_gradient(x, self.bias, factors):
            y: Tensor = routed_matmul(*arguments, gate, factors)
            return y
        y = fused_ops.epilogue(routed_matmul(*arguments, None, None), gate, None)
        return y if factors is None else (y * factors[..., None]).to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.qpack.shape}, bias={self.bias is not None}, {paths_of(self.qpack)}"


class Experts(nn.Module):
    """An MoE gated MLP: for each token, a weighted sum of `down(gate(g) * u)` over its experts.

    `gate_up` is `qpack.fuse([gate, up])`, or one tensor with the gate's rows first. A bias has a
    row for each expert. `gate` is "silu", "gelu", "gelu_tanh", or gpt-oss's "swiglu_oai".

    The weights may be shards: all by "experts", or gate and up by "rows" and `down` by "cols". The
    results are then all-reduced over `group`; without one, this rank's partial sum is returned.
    """

    def __init__(
        self,
        gate_up: Weight | FusedWeight,
        down: Weight,
        *,
        gate: str = "silu",
        gate_up_bias: Tensor | Weight | None = None,
        down_bias: Tensor | Weight | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        _check_fit(gate_up, down, gate)
        self.gate = gate
        self.group = None if group is None else checked_group(group)
        self.gate_up = RoutedLinear(gate_up, gate_up_bias)
        # If `down` is sharded by columns, only the first rank adds its bias.
        self.down = RoutedLinear(down, None if down.span[1].start else down_bias)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """For `x` of shape `(..., hidden)`, and `ids` and their `weights` of shape `(..., k)`."""
        if x.shape[:-1] != ids.shape[:-1] or weights.shape != ids.shape:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, ids, weights))
            raise UsageError(
                f"x, ids and weights have shapes {shapes}; they need (..., hidden) and (..., k)"
            )
        if self.group is not None:
            x = sum_gradients(x, self.group)
            weights = sum_gradients(weights, self.group)
        y: Tensor = self.down(self.gate_up(x, ids, self.gate), ids, factors=weights)
        # Under autocast, a sum would otherwise be float32.
        y = y.sum(-2, dtype=y.dtype)
        return y if self.group is None else sum_values(y, self.group)

    def extra_repr(self) -> str:
        """Shows the gate's activation in the module's repr."""
        return f"gate={self.gate!r}"


def _experts_shape(stack: object) -> tuple[int, ...]:
    if not isinstance(stack, Weight | FusedWeight):
        raise UsageError(f"an expert weight is {describe(stack)}; it must be one that qpack loaded")
    if len(stack.shape) != 3:
        raise UsageError(f"{stack.name!r} has shape {stack.shape}, so it is no tensor of experts")
    check_torch_reaches(stack.device)
    return stack.shape


def _check_fit(gate_up: Weight | FusedWeight, down: Weight, gate: str) -> None:
    experts, rows, _ = _experts_shape(gate_up)
    shape = _experts_shape(down)
    if isinstance(down, FusedWeight):
        raise UsageError(f"down is one tensor, but {down.name!r} is fused")
    if (experts, fused_ops.gated_width(rows, str(gate))) != (shape[0], shape[2]):
        raise UsageError(
            f"{gate_up.name!r} has shape {gate_up.shape}, so {down.name!r} needs {experts} "
            f"experts of {rows // 2} columns, not shape {shape}"
        )
    members = members_of(gate_up)
    width = down.span[1]
    is_one_tensor = len(members) == 1
    spans = [range(2 * len(width))] if is_one_tensor else [width, width]
    is_cut = len(width) < down._selection.placement.part.source.cols
    held = [(member.experts, member.span[0]) for member in members]
    wanted = [(down.experts, span) for span in spans]
    if held != wanted or (is_one_tensor and is_cut):
        raise UsageError(
            f"{gate_up.name!r} and {down.name!r} do not hold the same experts and the same part "
            "of their width; only gate and up as two tensors can be cut by 'rows'"
        )
