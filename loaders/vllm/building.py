"""Builds vLLM's model, without weights, and changes what would not compute as the file says."""

import copy
from typing import Any

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.model_executor.models.transformers import TransformersMoEForCausalLM
from vllm.model_executor.models.utils import extract_layer_index

from qpack.loaders.engine.rope import Rope
from qpack.loaders.hf.rotary import LongRope, read_ropes, rebuild_rotary
from qpack.loaders.models.header import Header
from qpack.loaders.models.model_config import RopeConfig


class TransformersMoE(TransformersMoEForCausalLM):
    """vLLM's Transformers backend for MoE models, with fixes for gpt-oss and DeepSeek."""

    def _create_model(self) -> Any:
        model = super()._create_model()
        for path, module in model.named_modules():
            # vLLM replaces only experts whose parameters are all 3D. qpack's add their own biases.
            if path.endswith(".experts"):
                for name, parameter in list(module.named_parameters()):
                    if parameter.ndim == 2:
                        delattr(module, name)
            # transformers gives the norms in latent attention a fixed epsilon.
            if hasattr(module, "variance_epsilon"):
                module.variance_epsilon = self.config.rms_norm_eps
        return model

    def replace_modules(self) -> None:
        super().replace_modules()
        # transformers' DeepSeek-V3 always scores experts by a sigmoid, and V2's files need softmax.
        if scoring := getattr(self.config, "scoring_func", None):
            for layer in self.moe_layers:
                layer.router.scoring_func = scoring


def build_model(vllm_config: Any, model_config: Any, prefix: str) -> Any:
    kind = get_model_architecture(model_config)[0]
    kind = TransformersMoE if kind is TransformersMoEForCausalLM else kind
    model = initialize_model(
        vllm_config, prefix=prefix, model_class=kind, model_config=model_config
    )
    if not model_config.using_transformers_backend():
        with set_current_vllm_config(vllm_config):
            _quantize_vocabulary(model, vllm_config.quant_config)
    return model


def _quantize_vocabulary(model: Any, quant_config: Any) -> None:
    """Replace the embedding and the output layer, which vLLM's own classes build unquantized."""
    for name, kind in {
        "model.embed_tokens": VocabParallelEmbedding,
        "lm_head": ParallelLMHead,
    }.items():
        if isinstance(model.get_submodule(name), VocabParallelEmbedding):
            sizes = (model.config.vocab_size, model.config.hidden_size)
            model.set_submodule(name, kind(*sizes, quant_config=quant_config, prefix=name))


def set_rope(model: Any, header: Header, model_config: Any, device: torch.device) -> None:
    """Give the model the engine's RoPE, which follows more of a file than a config can."""
    if not model_config.using_transformers_backend():
        _fill_rope_tables(model, header, model_config, device)
        return
    rebuild_rotary(model.model, header, device)
    if isinstance(model.model.rotary_emb, LongRope):
        model.model.rotary_emb.context = model_config.max_model_len


def _fill_rope_tables(model: Any, header: Header, model_config: Any, device: torch.device) -> None:
    config = model_config.hf_config
    for layer_type, rope in read_ropes(header, config).items():
        users = [
            module
            for path, module in model.named_modules()
            if hasattr(module, "rotary_emb")
            and config.layer_types[extract_layer_index(path)] == layer_type
        ]
        if users:
            _fill_rope_table(users, rope, model_config, device)


def _fill_rope_table(
    users: list[Any], rope: RopeConfig, model_config: Any, device: torch.device
) -> None:
    # vLLM shares one module among all models in the process that have the same settings.
    rotary = copy.deepcopy(users[0].rotary_emb)
    positions = np.arange(max(len(rotary.cos_sin_cache), model_config.max_model_len))
    table = np.empty((len(positions), rope.dimensions), np.float32)
    Rope(rope, model_config.max_model_len).write_angles(positions, table)
    rotary.cos_sin_cache = torch.from_numpy(table).to(device, rotary.cos_sin_cache.dtype)
    for module in users:
        module.rotary_emb = rotary
