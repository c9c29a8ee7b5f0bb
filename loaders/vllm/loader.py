"""Fill the model that vLLM has built with this rank's part of a file."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.utils.torch_utils import set_default_torch_dtype

from qpack.format_spec.artifact.manifest import Tensor
from ..hf.config import read_facts
from ..hf.filling import restored
from ..hf.header import Header
from ..hf.inventory import Source, bias_of, match_tensors
from ..hf.rotary import LongRope, rebuild_rotary
from ..model import load
from ..torch.modules import Quantized
from . import layers
from .methods import ExpertsMethod, MatrixMethod
from .pieces import load_pieces

# Only loggers under vLLM's own reach its log.
_logger = init_logger("vllm.qpack")
_Values = dict[str, torch.Tensor]


class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """`adopt` has done that."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        path, options = model_config.model_weights, self.load_config.model_loader_extra_config
        header, device = Header.read(path, options["source"]), model.device_config.device
        stage = _Stage(header, model)
        needs = dict(stage.claim_matrices())
        biases, others = stage.read_the_rest(options["source"], model_config.dtype)
        for layer in needs:
            # The file says which matrices have a bias, and `quantized` adds it.
            layer.bias = None
        _copy_parameters(header, model, others)
        pieces = [piece for need in needs.values() for piece in need.pieces]
        weights, loads = load_pieces(path, device, pieces, **options)
        for layer, need in needs.items():
            layer.quantized = need.build([weights[piece] for piece in need.pieces], biases)
        for loaded in loads:
            _logger.info("%s", loaded.report)

        # vLLM has made the activations' type the default, which would round the frequencies.
        with set_default_torch_dtype(torch.float32):
            rebuild_rotary(model.model, header, device)
        if isinstance(model.model.rotary_emb, LongRope):
            model.model.rotary_emb.context = model_config.max_model_len
        _key_compiled_code(model)


class _Stage:
    """The file's parameters, less those of a pipeline's other stages, and who has taken which."""

    def __init__(self, header: Header, model: Any) -> None:
        self._header, self._model = header, model
        absent = tuple(f"{n}." for n, m in model.named_modules() if isinstance(m, PPMissingLayer))
        sources = match_tensors(read_facts(header))
        self._left = {name: one for name, one in sources.items() if not name.startswith(absent)}
        self._biases: list[tuple[Source, list[Tensor]]] = []

    def claim_matrices(self) -> Iterator[tuple[Any, layers.Need]]:
        for name, layer in self._model.named_modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, ExpertsMethod):
                gate_up = self._claim(f"{layer.layer_name}.gate_up_proj")
                (down,) = self._claim(f"{layer.layer_name}.down_proj")
                gate = str(self._header.architecture.expert_gate)
                yield layer, layers.of_experts(layer, gate_up, down, gate)
            elif isinstance(method, MatrixMethod) and isinstance(layer, LinearBase):
                yield layer, self._claim_linear(name, layer)
            elif isinstance(method, MatrixMethod):
                yield layer, layers.of_vocabulary(layer, *self._claim(f"{name}.weight"))

    def _claim_linear(self, name: str, layer: Any) -> layers.Need:
        parent, _, own = name.rpartition(".")
        members = self._model.packed_modules_mapping.get(own, [own])
        # A file may hold as one matrix what vLLM has merged.
        stored = [own] if f"{name}.weight" in self._left else members
        tensors = [tensor for one in stored for tensor in self._claim(f"{parent}.{one}.weight")]
        paired = self._header.architecture.interleaved
        head_sizes = [self._model.config.head_dim if one in paired else 0 for one in members]
        return layers.of_linear(layer, tensors, head_sizes)

    def _claim(self, parameter: str) -> list[Tensor]:
        tensors = [self._header.tensors[name] for name in self._left.pop(parameter).tensors]
        if bias := self._left.pop(bias_of(parameter), None):
            self._biases.append((bias, tensors))
        return tensors

    def read_the_rest(self, source: str | None, dtype: torch.dtype) -> tuple[_Values, _Values]:
        """Biases by their matrices' names, and then norms and routers. All are small and whole."""
        wanted = [*(bias for bias, _ in self._biases), *self._left.values()]
        names = [name for one in wanted for name in one.tensors]
        with load(self._header.path, "cpu", only=names, source=source) as weights:
            values = {one: restored(one, weights).squeeze().to(dtype) for one in wanted}
        biases: _Values = {}
        for bias, tensors in self._biases:
            parts = values[bias].split([tensor.rows for tensor in tensors], -1)  # type: ignore[no-untyped-call]
            biases |= {tensor.name: part for tensor, part in zip(tensors, parts, strict=True)}
        return biases, {parameter: values[one] for parameter, one in self._left.items()}


def _copy_parameters(header: Header, model: Any, values: _Values) -> None:
    """vLLM would pass over a bias that it has no place for, and leave a parameter unset."""
    # A router has two names.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {parameters.get(name) for name in values}
    unset = [name for name, one in parameters.items() if one.numel() and one not in filled]
    if unmatched := [*unset, *(name for name in values if name not in parameters)]:
        header.refuse(f"it and vLLM's model do not agree on the parameter {unmatched[0]!r}")
    model.load_weights(values.items())


def _key_compiled_code(model: Any) -> None:
    """Compiled code holds each weight's type and layout, which vLLM's cache would not notice."""
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    described = [(module._storage, getattr(module, "bias", None) is None) for module in modules]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    model.vllm_config.additional_config["qpack_weights"] = digest
