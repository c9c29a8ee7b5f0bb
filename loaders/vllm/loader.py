"""Fill the model that vLLM has built with this rank's shard of a file."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.utils.torch_utils import set_default_torch_dtype

from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.hf.rotary import LongRope, rebuild_rotary
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.config import read_facts
from qpack.loaders.models.header import Header
from qpack.loaders.models.inventory import Source, match_tensors
from qpack.loaders.torch.modules import Quantized
from . import layers
from .methods import ExpertsMethod, MatrixMethod

# Only loggers under vLLM's own reach its log.
_logger = init_logger("vllm.qpack")


class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """Does nothing: `arguments.adopt` has already found or downloaded the file."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        path, options = model_config.model_weights, self.load_config.model_loader_extra_config
        header, device = Header.read(path, options["source"]), model.device_config.device
        sources = _sources_of_stage(header, model)
        claims = dict(_claims(header, model, sources))
        for layer, claim in claims.items():
            sources |= claim.sources
            # The file says which matrices have a bias, and `quantized` adds it.
            layer.bias = None
        parameters = Parameters(header, sources, device, **options)
        built = {layer: one.build(parameters, model_config.dtype) for layer, one in claims.items()}
        _copy_the_rest(header, model, parameters)
        for layer, module in built.items():
            layer.quantized = module
        _logger.info("%s", parameters.loaded.report)

        # vLLM set the default dtype to the activations', which would round RoPE's frequencies.
        with set_default_torch_dtype(torch.float32):
            rebuild_rotary(model.model, header, device)
        if isinstance(model.model.rotary_emb, LongRope):
            model.model.rotary_emb.context = model_config.max_model_len
        _key_compiled_code(model)


def _sources_of_stage(header: Header, model: Any) -> dict[str, Source]:
    """The file's parameters, without those of other pipeline-parallel stages."""
    absent = tuple(f"{n}." for n, m in model.named_modules() if isinstance(m, PPMissingLayer))
    sources = match_tensors(read_facts(header))
    return {name: one for name, one in sources.items() if not name.startswith(absent)}


def _claims(
    header: Header, model: Any, sources: layers.Sources
) -> Iterator[tuple[Any, layers.Claim]]:
    """Each vLLM layer that runs on qpack's kernels, with its Claim."""
    for name, layer in model.named_modules():
        method, own = getattr(layer, "quant_method", None), f"{name}.weight"
        if isinstance(method, ExpertsMethod):
            gate = str(architecture_of(header).expert_gate)
            yield layer, layers.of_experts(layer, header, sources, gate)
        elif isinstance(method, MatrixMethod) and isinstance(layer, LinearBase):
            parent, _, child = name.rpartition(".")
            members = model.packed_modules_mapping.get(child, [child])
            outputs = [f"{parent}.{member}.weight" for member in members]
            # A file may hold as one matrix what vLLM has merged.
            stored = {one: sources[one] for one in ([own] if own in sources else outputs)}
            yield layer, layers.of_linear(layer, header, stored, outputs)
        elif isinstance(method, MatrixMethod):
            yield layer, layers.of_vocabulary(layer, header, own, sources[own])


def _copy_the_rest(header: Header, model: Any, parameters: Parameters) -> None:
    """Load the remaining parameters, such as norms and routers. Refuses a mismatch vLLM ignores."""
    # Keep duplicates, since a router's weight is registered under two names.
    places = dict(model.named_parameters(remove_duplicate=False))
    filled = {places.get(name) for name in parameters.left}
    unset = [name for name, one in places.items() if one.numel() and one not in filled]
    if unmatched := [*unset, *(name for name in parameters.left if name not in places)]:
        header.refuse(f"it and vLLM's model do not agree on the parameter {unmatched[0]!r}")
    model.load_weights(
        (name, parameters.take_values(name, places[name].shape)) for name in list(parameters.left)
    )


def _key_compiled_code(model: Any) -> None:
    """Key vLLM's compile cache by the weights' types and layouts, which compiled code bakes in."""
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    described = [(module._storage, getattr(module, "bias", None) is None) for module in modules]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    model.vllm_config.additional_config["qpack_weights"] = digest
