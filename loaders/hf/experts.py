"""A quantized replacement for transformers' experts module, which supports PEFT adapters."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qpack.loaders.core.weight import members_of
from qpack.loaders.torch import fused_ops
from qpack.loaders.torch.experts import Experts
from qpack.loaders.torch.scaled import LoadedMatrix, experts_of
from .placeholders import Placeholders

_PARAMETERS = ("gate_up_proj", "down_proj")


class AdaptableExperts(Placeholders, Experts):
    def __init__(self, original: nn.Module, zero: Tensor, *stacks: Any, **options: Any) -> None:
        Experts.__init__(self, *stacks, **options)
        self.hold_places_of(original, _PARAMETERS, zero)
        # transformers' gpt-oss transposes its matrices, and interleaves the gate and up outputs.
        self.is_transposed = getattr(original, "is_transposed", False)
        self.is_concatenated = getattr(original, "is_concatenated", True)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate_up_change, down_change = map(self.change_to, _PARAMETERS)
        if gate_up_change is None and down_change is None:
            return super().forward(x, ids, weights)
        both = self.gate_up(x, ids)
        if gate_up_change is not None:
            change = self._times(gate_up_change, x[..., None, :].expand(*ids.shape, -1), ids)
            both = both + (change if self.is_concatenated else _side_by_side(change))
        inner = fused_ops.epilogue(both, self.gate, None)
        y = self.down(inner, ids)
        if down_change is not None:
            y = y + self._times(down_change, inner, ids)
        total: Tensor = (y * weights[..., None]).sum(-2).to(y.dtype)
        return total

    def _times(self, change: Tensor, x: Tensor, ids: Tensor) -> Tensor:
        matrices = (change if self.is_transposed else change.mT).unbind()
        y = x.new_zeros(*ids.shape, matrices[0].shape[1])
        held = members_of(self.down.qpack)[0].experts
        for expert in set(ids.flatten().tolist()).intersection(held):
            y[ids == expert] = (x[ids == expert] @ matrices[expert]).to(y.dtype)
        return y


def adaptable_experts(
    original: nn.Module, zero: Tensor, gate_up: LoadedMatrix, down: LoadedMatrix, gate: str
) -> Experts:
    return experts_of(gate_up, down, gate, partial(AdaptableExperts, original, zero))


def _side_by_side(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[..., ::2], interleaved[..., 1::2]], -1)
