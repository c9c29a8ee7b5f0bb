"""qpack's vLLM quantization methods. Each calls `layer.quantized`, which the loader sets."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora import model_manager, utils
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase

from qpack.loaders.torch.modules import frozen


class MatrixMethod(LinearMethodBase):
    """The quantization method of a linear layer, the embedding or the output layer."""

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        # A placeholder, which vLLM uses to tie the output layer to the embedding and find a device.
        layer.weight = frozen(torch.empty(0))

    def apply(self, layer: Any, x: Tensor, bias: None = None) -> Any:
        return layer.quantized(x)

    def embedding(self, layer: Any, ids: Tensor) -> Any:
        return layer.quantized(ids)


class ExpertsMethod(FusedMoEMethodBase):
    """The quantization method of an MoE layer. vLLM itself routes tokens and sums over ranks."""

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Any:
        # On a GPU, tokens that only pad a batch get the expert -1, for which qpack gives NaN.
        return layer.quantized(x, topk_ids.clamp(min=0), topk_weights)


def keep_lora_off_experts() -> None:
    """vLLM adapts experts only inside its own MoE kernels, and would fail to wrap qpack's.

    With them off its list of modules, it also refuses an adapter that has weights for them.
    """
    model_manager.get_supported_lora_modules = _adaptable


def _adaptable(model: Any) -> list[str]:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    is_ours = any(isinstance(method, ExpertsMethod) for method in methods)
    return [
        name
        for name in utils.get_supported_lora_modules(model)
        if not (is_ours and name == "experts")
    ]
