"""Stand-ins for torch's Linear and Embedding, over a loaded weight, which is their `qpack`.

Their `weight` is an empty tensor, for libraries that ask it for a device and a dtype.
"""

import torch
from torch import Tensor, nn

from qpack.format_spec.base.errors import DeviceError, UsageError
from ..arrays import describe, dtype_name
from ..dtypes import FLOATS
from ..weight import FusedWeight, Weight, members_of
from . import ops


class Linear(nn.Linear):
    """`x @ weight.T + bias`. Gradients reach x, and a bias that asks for them; never the weight."""

    def __init__(self, weight: Weight | FusedWeight, bias: Tensor | Weight | None = None) -> None:
        # Adapter libraries look for nn.Linear, whose own __init__ would allocate a matrix.
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix_shape(weight)
        self._handle = ops.Handle(weight)
        # An integer type tells those libraries that the weight is quantized.
        _add_empty_weight(self, torch.int8, weight.device)
        self.register_parameter("bias", None if bias is None else _bias_for(weight, bias))

    @property
    def qpack(self) -> Weight | FusedWeight:
        return self._handle.weight

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.bias)

    def argmax(self, x: Tensor) -> Tensor:
        """`self(x).argmax(-1)`, without writing the logits out unless there is a bias."""
        if self.bias is not None:
            return self.forward(x).argmax(-1)
        ids: Tensor = ops.argmax(self._input(x).detach(), self._handle.number)
        return ids

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest logits in float32, best first, and their indices. Has no gradient."""
        if self.bias is None:
            values, ids = ops.topk(self._input(x).detach(), self._handle.number, k)
        else:
            values, ids = self.forward(x).detach().float().topk(k)
        return values, ids

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {_storage(self.qpack)}"

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = ops.matmul(self._input(x), bias, self._handle.number, self.out_features)
        return y

    def _input(self, x: Tensor) -> Tensor:
        kind = x.device.type
        return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class Embedding(nn.Module):
    """Looks up rows of `weight`, as `dtype`: by default, torch's default."""

    weight: Tensor

    def __init__(self, weight: Weight, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if isinstance(weight, FusedWeight):
            raise UsageError(f"an Embedding takes one weight, but {weight.name!r} is fused")
        self.num_embeddings, self.embedding_dim = matrix_shape(weight)
        self._handle = ops.Handle(weight)
        # Through this, `model.half()` and the like set the type of the rows.
        _add_empty_weight(self, float_dtype(dtype), weight.device)

    @property
    def qpack(self) -> Weight:
        assert isinstance(self._handle.weight, Weight)
        return self._handle.weight

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = ops.rows(ids, self._handle.number, self.embedding_dim, self.weight.dtype)
        return rows

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {_storage(self.qpack)}"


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
    name = dtype_name(torch.get_default_dtype() if dtype is None else dtype)
    if name not in FLOATS:
        raise UsageError(f"dtype is {name}; it must be float32, float16 or bfloat16")
    found: torch.dtype = getattr(torch, name)
    return found


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _add_empty_weight(module: nn.Module, dtype: torch.dtype, device: str) -> None:
    module.register_buffer("weight", torch.empty(0, dtype=dtype, device=device), persistent=False)


def _bias_for(weight: Weight | FusedWeight, bias: Tensor | Weight) -> nn.Parameter:
    if not isinstance(bias, Tensor | Weight):
        raise UsageError(f"bias is {describe(bias)}; it must be a torch tensor or a loaded weight")
    if tuple(bias.shape) != weight.shape[:1]:
        raise UsageError(
            f"the bias has shape {tuple(bias.shape)}, but {weight.name!r} has "
            f"{weight.shape[0]} rows"
        )
    if str(bias.device) != weight.device:
        raise UsageError(f"the bias is on {bias.device}, but {weight.name!r} is on {weight.device}")
    if isinstance(bias, Weight):
        return frozen(bias.dequantize(torch.float32))
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)


def _storage(weight: Weight | FusedWeight) -> str:
    return " + ".join(f"{member.type} {member.path}" for member in members_of(weight))
