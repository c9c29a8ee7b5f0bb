"""Importing this registers qpack's quantization config and model loader with vLLM.

A worker process imports it as it unpickles the configuration, which holds a `Config`.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader

from qpack.format_spec.layouts.targets import OLDEST_ARCH
from . import NAME
from .dense import LATENT_EXPANSION
from .loader import Loader
from .methods import ExpertsMethod, MatrixMethod


class Config(QuantizationConfig):
    """qpack's quantization config. It has no settings, since each tensor records its own type."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_ARCH

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if prefix.endswith(f".{LATENT_EXPANSION}"):
            return UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts):
            return ExpertsMethod(layer.moe_config)
        return MatrixMethod() if isinstance(layer, LinearBase | VocabParallelEmbedding) else None


register_quantization_config(NAME)(Config)
register_model_loader(NAME)(Loader)
