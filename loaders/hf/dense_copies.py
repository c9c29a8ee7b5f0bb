"""Unquantized copies of qpack's modules, with weights as transformers has them, for adapters."""

import torch
from torch import Tensor, nn

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.core.weight import members_of
from qpack.loaders.torch.modules import Embedding, Linear, Quantized, frozen
from qpack.loaders.torch.parallel import ParallelEmbedding
from qpack.loaders.torch.scaled import ScaledLinear
from .placeholders import ZeroLinear
from .projections import Projection

_LINEARS = (Linear, ScaledLinear, Projection)


class DenseCopies(nn.ModuleDict):
    """PEFT's `modules_to_save`: a copy of one module for each adapter, to train and save whole."""

    def __setitem__(self, key: str, module: nn.Module) -> None:
        if is_stored_otherwise(module):
            module = dense_copy(
                module, torch.float32, f"a {type(module).__name__} in modules_to_save"
            )
        super().__setitem__(key, module)


class _DenseLinear(nn.Linear):
    """Computes in its own dtype, which need not be that of the activations."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class _ScaledEmbedding(nn.Embedding):
    embed_scale: float

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class _NormPlusOne(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, self.normalized_shape, self.weight + 1, self.eps)


def is_stored_otherwise(root: nn.Module) -> bool:
    """Whether any module in `root` lacks the `weight` that its twin in transformers has."""
    return any(
        isinstance(module, Quantized | Projection | ZeroLinear)
        or "qpack_holds_one_more" in vars(module)
        for module in root.modules()
    )


def dense_copy(
    module: nn.Module, dtype: torch.dtype, name: str
) -> nn.RMSNorm | nn.Embedding | nn.Linear:
    copy: nn.RMSNorm | nn.Embedding | nn.Linear
    # qpack's own hooks reorder a matrix's inputs or outputs.
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    is_plain = not (has_hooks or hasattr(module, "qpack_is_transposed"))
    if isinstance(module, nn.RMSNorm) and is_plain:
        copy = _NormPlusOne(len(module.weight), module.eps, device="meta")
        weight = module.weight - 1
    elif isinstance(module, Embedding) and not isinstance(module, ParallelEmbedding):
        copy = _ScaledEmbedding(module.num_embeddings, module.embedding_dim, device="meta")
        copy.embed_scale = getattr(module, "embed_scale", 1.0)
        weight = _values(module, module.weight.dtype)
    elif isinstance(module, Linear | Projection) and type(module) in _LINEARS and is_plain:
        copy = _DenseLinear(module.in_features, module.out_features, False, device="meta")
        if module.bias is not None:
            copy.bias = frozen(module.bias.detach().to(dtype, copy=True))
        if isinstance(module, Projection):
            weight = module._pick(_values(module._fused[0], dtype).T).T.contiguous()
        else:
            weight = _values(module, dtype)
    else:
        raise QpackError(
            f"{name} cannot have trained weights, since it is quantized; only an embedding, a "
            "norm or a plain linear layer can be copied for an adapter"
        )
    copy.weight = frozen(weight.detach())
    return copy.train(module.training)


def _values(module: Quantized, dtype: torch.dtype) -> Tensor:
    if isinstance(module, ScaledLinear):
        return (_dequantized(module, torch.float32) * module.scales[:, None]).to(dtype)
    return _dequantized(module, dtype)


def _dequantized(module: Quantized, dtype: torch.dtype) -> Tensor:
    return torch.cat([member.dequantize(dtype) for member in members_of(module.qpack)])
