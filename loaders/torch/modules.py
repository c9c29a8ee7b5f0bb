"""Replacements for torch's Linear and Embedding, over a weight that stays quantized."""

import copy
from collections.abc import Callable, Iterable
from typing import Self, cast

import torch
from torch import Tensor, nn

from qpack.format_spec.base.errors import DeviceError, QpackError, UsageError
from qpack.loaders.core.arrays import describe
from qpack.loaders.core.multiplier import float_name, wrong_width
from qpack.loaders.core.weight import FusedWeight, Weight, members_of
from . import fused_ops, ops
from .stored import lend

_ARITHMETIC = ("add", "iadd", "sub", "mul", "imul", "copy")


class Quantized(nn.Module):
    """A module over a loaded weight, whose bytes are buffers that `state_dict` omits."""

    weight: Tensor

    @property
    def qpack(self) -> Weight | FusedWeight:
        """The loaded weight."""
        return self._loaded

    def _hold(self, weight: Weight | FusedWeight, placeholder: Tensor) -> None:
        self._loaded = weight
        tensors, self._storage = lend(weight)
        self._names = tuple(f"qpack_bytes{index}" for index in range(len(tensors)))
        # Libraries ask `weight` for a device and a dtype.
        for name, tensor in [("weight", placeholder), *zip(self._names, tensors, strict=True)]:
            self.register_buffer(name, tensor, persistent=False)

    def _stored(self) -> tuple[list[Tensor], str]:
        return cast("list[Tensor]", [self._buffers[name] for name in self._names]), self._storage

    def __deepcopy__(self, copies: dict[int, object]) -> Self:
        copies.update({id(tensor): tensor for tensor in self._stored()[0]})
        twin = copies[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), copies))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._refuse_to_move(fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _refuse_to_move(self, fn: Callable[[Tensor], Tensor]) -> None:
        held = self._stored()[0][0]
        moved = fn(held.new_empty(0))
        if (moved.device, moved.dtype) != (held.device, held.dtype):
            raise QpackError(
                f"{self.qpack.name!r} is laid out for {held.device}, so it cannot become "
                f"{moved.dtype} on {moved.device}; load its file on that device instead"
            )


class NoValues(Tensor):
    """An empty placeholder for `weight`. Arithmetic raises, so an adapter merge fails loudly."""

    def __deepcopy__(self, _: object) -> Self:
        return self

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Iterable[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if getattr(func, "__name__", "").strip("_") in _ARITHMETIC:
            raise QpackError(
                "a quantized weight has no values to read or change, so keep the adapter unmerged, "
                "and use no DoRA"
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class Linear(Quantized, nn.Linear):
    """`x @ weight.T + bias`, in x's dtype or autocast's.

    `weight` is a loaded matrix or comes from `qpack.fuse`; `bias` is a tensor or a loaded vector.
    Gradients flow to x, and to a bias that requires them, but never to the weight.
    """

    def __init__(self, weight: Weight | FusedWeight, bias: Tensor | Weight | None = None) -> None:
        # Adapter libraries look for nn.Linear, whose own __init__ would allocate a matrix.
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix_shape(weight)
        # An integer type tells those libraries that the weight is quantized.
        empty = torch.empty(0, dtype=torch.int8, device=weight.device)
        self._hold(weight, empty.as_subclass(NoValues))
        self.register_parameter("bias", None if bias is None else bias_for(weight, bias))

    def forward(self, x: Tensor) -> Tensor:
        """For `x` of shape `(..., in_features)`."""
        return self._multiply(x, self.bias)

    def fused(
        self,
        x: Tensor,
        *,
        norm: nn.RMSNorm | None = None,
        gate: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`self(norm(x))`, gated, plus `residual`: in one kernel launch where possible.

        `gate` is "silu", "gelu" or "gelu_tanh". It is applied to the first half of the outputs,
        which then multiplies the second. Where a gradient is wanted, the steps run one by one.
        """
        x = self._input(x)
        weights, epsilon = _norm_parts(norm)
        if type(self) is not Linear or wants_gradient(x, self.bias, weights, residual):
            fused_ops.check(x, self.out_features, weights, gate, residual)
            return fused_ops.epilogue(self(fused_ops.prologue(x, weights, epsilon)), gate, residual)
        y: Tensor = ops.fused_matmul(
            *self._stored(), x, self.bias, weights, epsilon, gate, residual
        )
        return y

    def argmax(self, x: Tensor) -> Tensor:
        """`self(x).argmax(-1)`, without writing the logits out unless there is a bias."""
        if self.bias is not None:
            return self.forward(x).argmax(-1)
        return ops.argmax(*self._stored(), self._input(x).detach())

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest logits in float32, best first, and their indices. Has no gradient."""
        if self.bias is None:
            values, ids = ops.topk(*self._stored(), self._input(x).detach(), k)
        else:
            values, ids = self.forward(x).detach().float().topk(k)
        return values, ids

    def extra_repr(self) -> str:
        """Shows the sizes, and each weight's quantization type and execution path."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {paths_of(self.qpack)}"

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return ops.matmul(*self._stored(), self._input(x), bias)

    def _input(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise wrong_width(self.qpack.name, self.in_features, x)
        return autocast(x)


class Embedding(Quantized, nn.Embedding):
    """Looks up rows of the loaded matrix `weight`, as `dtype`: by default, torch's default."""

    def __init__(self, weight: Weight | FusedWeight, dtype: torch.dtype | None = None) -> None:
        # Adapter libraries look for nn.Embedding, whose own __init__ would allocate a matrix.
        nn.Module.__init__(self)
        self.padding_idx = self.max_norm = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = False
        self.sparse = False
        if isinstance(weight, FusedWeight):
            raise UsageError(f"an Embedding takes one weight, but {weight.name!r} is fused")
        self.num_embeddings, self.embedding_dim = matrix_shape(weight)
        # `model.half()` and the like convert this placeholder, and so set the output's dtype.
        self._hold(weight, torch.empty(0, dtype=float_dtype(dtype), device=weight.device))

    def forward(self, ids: Tensor) -> Tensor:
        """An id out of range raises on the CPU, and gives a row of NaN on a GPU."""
        return ops.rows(*self._stored(), ids, self.weight.dtype)

    def extra_repr(self) -> str:
        """Shows the sizes, and the weight's quantization type and execution path."""
        return f"{self.num_embeddings}, {self.embedding_dim}, {paths_of(self.qpack)}"


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def wants_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _norm_parts(norm: nn.RMSNorm | None) -> tuple[Tensor | None, float]:
    if norm is None:
        return None, 0.0
    if type(norm) is not nn.RMSNorm or norm.weight is None or norm.eps is None:
        raise UsageError("norm must be a torch.nn.RMSNorm with weights and an eps")
    return norm.weight, norm.eps


def matrix_shape(weight: object) -> tuple[int, int]:
    if not isinstance(weight, Weight | FusedWeight):
        raise UsageError(f"weight is {describe(weight)}; it must be one that qpack loaded")
    if len(weight.shape) != 2:
        raise UsageError(f"{weight.name!r} has shape {weight.shape}, so it is no matrix")
    check_torch_reaches(weight.device)
    return weight.shape[0], weight.shape[1]


def check_torch_reaches(device: str) -> None:
    if device != "cpu" and not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} cannot use {device}; install a CUDA build")


def float_dtype(dtype: object) -> torch.dtype:
    name = float_name(torch.get_default_dtype() if dtype is None else dtype)
    found: torch.dtype = getattr(torch, name)
    return found


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def bias_for(weight: Weight | FusedWeight, bias: Tensor | Weight) -> nn.Parameter:
    if not isinstance(bias, Tensor | Weight):
        raise UsageError(f"bias is {describe(bias)}; it must be a torch tensor or a loaded weight")
    if tuple(bias.shape) != weight.shape[:-1]:
        raise UsageError(
            f"the bias has shape {tuple(bias.shape)}, but {weight.name!r} has "
            f"{' x '.join(map(str, weight.shape[:-1]))} rows"
        )
    if str(bias.device) != weight.device:
        raise UsageError(f"the bias is on {bias.device}, but {weight.name!r} is on {weight.device}")
    if isinstance(bias, Weight):
        return frozen(bias.dequantize(torch.float32))
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)


def paths_of(weight: Weight | FusedWeight) -> str:
    return " + ".join(f"{member.type} {member.path}" for member in members_of(weight))
