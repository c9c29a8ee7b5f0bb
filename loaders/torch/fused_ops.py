"""A matmul with its prologue, an RMSNorm, and its epilogue, a gated activation or a residual."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.core.backend import Fused
from qpack.loaders.core.multiplier import _check_floats
from .stored import StoredWeight


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's variant of SwiGLU."""
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": _clamped_swiglu,
}


def prologue(x: Tensor, norm: Tensor | None, epsilon: float) -> Tensor:
    if norm is None:
        return x
    wide = torch.promote_types(x.dtype, norm.dtype)
    return torch.rms_norm(x.to(wide), norm.shape, norm.to(wide), epsilon).to(x.dtype)


def epilogue(y: Tensor, gate: str | None, residual: Tensor | None) -> Tensor:
    if gate is not None:
        y = GATES[gate](*y.chunk(2, -1))
    return y if residual is None else y + residual


def gated_width(rows: int, gate: str | None) -> int:
    if gate is not None and (gate not in GATES or rows % 2):
        raise UsageError(
            f"gate is {gate!r}; it must be one of {list(GATES)}, for an even number of rows"
        )
    return rows // 2 if gate else rows


def check(
    x: Tensor, rows: int, norm: Tensor | None, gate: str | None, residual: Tensor | None
) -> tuple[int, ...]:
    """Validate the prologue's and epilogue's arguments, and return the result's shape."""
    shape = (*x.shape[:-1], gated_width(rows, gate))
    if norm is not None and (norm.shape, norm.device) != (x.shape[-1:], x.device):
        raise UsageError(f"the norm must have {x.shape[-1]} weights, on {x.device}")
    if residual is not None and not (
        residual.shape == shape and (residual.dtype, residual.device) == (x.dtype, x.device)
    ):
        raise UsageError(f"the residual must be {x.dtype} of shape {shape}, on {x.device}")
    return shape


def fused_matmul(
    weight: StoredWeight,
    x: Tensor,
    bias: Tensor | None,
    norm: Tensor | None,
    epsilon: float,
    gate: str | None,
    residual: Tensor | None,
) -> Tensor:
    """Fuse what the kernel supports for this weight and batch size, and run the rest in torch."""
    arrays, dtype = weight._check_input(x)
    matrices = weight._matrices
    if bias is not None:
        _check_floats("bias", bias, arrays, weight.shape[:1])
    shape = check(x, weight.shape[0], norm, gate, residual)
    taken = set()
    if x.numel() and weight.shape[0]:
        is_normed = norm is not None and norm.dtype == x.dtype
        taken = matrices.fusable(dtype, x.numel() // x.shape[-1], is_normed, gate)
    if "norm" not in taken:
        x = prologue(x, norm, epsilon)
        norm = None
    if not taken:
        return epilogue(weight.matmul(x, bias), gate, residual)
    own_gate = gate if "gate" in taken else None
    own_residual = residual if "residual" in taken else None
    y = x.new_empty(shape if own_gate else (*shape[:-1], weight.shape[0]))
    matrices.fused_matmul(arrays, x, bias, y, Fused(norm, epsilon, own_gate, own_residual))
    return epilogue(y, None if own_gate else gate, None if "residual" in taken else residual)
