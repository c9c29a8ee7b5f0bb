"""Fill the model that vLLM has built with this rank's shard of a file."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import PPMissingLayer

from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.models.tensor_map import Source, match_tensors
from qpack.loaders.torch.modules import Quantized
from . import dense, layers
from .building import build_model, set_rope
from .fingerprint import FINGERPRINT, unchanged
from .logits import guard_logits
from .memory import room_for_quantized
from .methods import ExpertsMethod, MatrixMethod, keep_lora_off_experts

# Only loggers under vLLM's own reach its log.
_logger = init_logger("vllm.qpack")


class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """Does nothing: `arguments.adopt` has already found or downloaded the file."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        self._vllm_config = vllm_config
        return build_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        options = dict(self.load_config.model_loader_extra_config)
        path = model_config.model_weights
        source = options.get("source")
        with unchanged(path, source, options.pop(FINGERPRINT, None)):
            header = Header.read(path, source)
            self._fill(header, model, model_config, options)
        guard_logits(model, header, model_config, self._vllm_config.device_config.device)
        _key_compiled_code(model, self._vllm_config)
        if self._vllm_config.lora_config:
            keep_lora_off_experts()

    def _fill(self, header: Header, model: Any, model_config: Any, options: dict[str, Any]) -> None:
        device = self._vllm_config.device_config.device
        limit = options.pop("gpu_memory", None)
        sources = _sources_of_stage(header, model)
        claims = dict(_claims(header, model, sources))
        for layer, claim in claims.items():
            for name in (*claim.sources, *claim.replaces):
                sources.pop(name, None)
            # The file says which matrices have a bias, and `quantized` adds it.
            layer.bias = None
        unquantized = dense.dense_sources(header, model, sources)
        # A load of their own is freed once they are copied, so that none is held twice.
        parameters = Parameters(header, unquantized, device, **options)
        with parameters.loaded:
            dense.fill(header, model, parameters)

        quantized: dict[str, Source] = {}
        for claim in claims.values():
            quantized.update(claim.sources)
        quantized |= {name: source for name, source in sources.items() if name not in unquantized}
        room = room_for_quantized(header, model, self._vllm_config, limit)
        with ExitStack() as unless_built:
            parameters = Parameters(header, quantized, device, gpu_memory=room, **options)
            unless_built.enter_context(parameters.loaded)
            for layer, claim in claims.items():
                layer.quantized = claim.build(parameters, model_config.dtype)
            for name in parameters.left:
                dense.refuse_mismatch(header, name)
            set_rope(model, header, model_config, device)
            unless_built.pop_all()
        _logger.info("%s", parameters.loaded.report)


def _sources_of_stage(header: Header, model: Any) -> dict[str, Source]:
    """The file's parameters, by vLLM's names, without those of other pipeline-parallel stages."""
    absent = tuple(
        f"{path}." for path, module in model.named_modules() if isinstance(module, PPMissingLayer)
    )
    sources = match_tensors(read_hparams(header))
    own_class = architecture_of(header).vllm_class
    for old, new in own_class.renames.items() if own_class else ():
        sources = {name.replace(old, new, 1): source for name, source in sources.items()}
    return {name: source for name, source in sources.items() if not name.startswith(absent)}


def _claims(
    header: Header, model: Any, sources: layers.Sources
) -> Iterator[tuple[Any, layers.Claim]]:
    """Each vLLM layer that runs on qpack's kernels, with its Claim.

    Layers are named by their `prefix`, since a shared expert is also a part of the routed ones.
    """
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        try:
            if isinstance(method, ExpertsMethod):
                activation = str(architecture_of(header).expert_gate)
                yield layer, layers.of_experts(layer, header, sources, activation)
            elif isinstance(method, MatrixMethod) and isinstance(layer, LinearBase):
                child = layer.prefix.rpartition(".")[2]
                members = model.packed_modules_mapping.get(child, [child])
                yield layer, layers.of_linear(layer, header, sources, members)
            elif isinstance(method, MatrixMethod):
                own = f"{layer.prefix}.weight"
                yield layer, layers.of_vocabulary(layer, header, own, sources[own])
        except KeyError as missing:
            dense.refuse_mismatch(header, missing.args[0])


def _key_compiled_code(model: Any, vllm_config: Any) -> None:
    """Key vLLM's compile cache by what compiled code bakes in: types, layouts, scales, biases."""
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    described = [
        (type(module), module._storage, sorted(dict(module.named_parameters())))
        for module in modules
    ]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    vllm_config.additional_config["qpack_weights"] = digest
