"""The memory that a run takes beside the weights, from a dry run that loads nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NoReturn

import numpy as np

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.gguf.tensor_roles import is_large_table
from qpack.loaders.core.backend import Backend, Selection
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Placement
from qpack.loaders.core.weight import Weight
from qpack.loaders.gpu.matmul.workspace_size import WorkspaceSize, workspace_size
from qpack.loaders.lora.adapter import Adapter
from qpack.loaders.lora.weights import AdaptedWeight, AdapterWeights
from qpack.loaders.models.header import Header
from qpack.loaders.models.model_config import ModelConfig
from qpack.loaders.models.mtp import MtpConfig
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.batch import STATE_ITEM_BYTES
from qpack.loaders.operators.matmul import Matmul
from .caches import CacheLayout
from .dry_run import DryRun, largest_step
from .output_layer import output_linear, rows_at_once
from .processors import StepSettings
from .recorder import Recorder
from .residuals.build import build_decoder, build_mtp_layer
from .rollback import MOST_DRAFT_STEP_TOKENS
from .tensors import Tensors

_FLOAT_BYTES = ITEM_BYTES["float32"]
# Sampling keeps several copies of a token's logits.
_SAMPLING_COPIES = 12


class _NothingLoaded(Backend):
    """Its weights have shapes, and no numbers."""

    def __init__(self) -> None:
        self.closed = False

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("a dry run multiplies nothing")

    _as_tensor = matrices = experts = _refuse


class _UnreadTensors(Tensors):
    def values(self, name: str) -> Floats:
        return np.ones(math.prod(self.weights[self.prefix + name].shape), np.float32)


class RunSizes:
    def __init__(
        self,
        header: Header,
        config: ModelConfig,
        mtp: MtpConfig | None,
        lora: Adapter | None,
        settings: StepSettings,
    ) -> None:
        self._config = config
        self._settings = settings
        stored = {name: header.tensors[name] for name in config.tensors}
        if mtp is not None:
            stored |= {name: mtp.header.tensors[name] for name in mtp.tensors}
        backend = _NothingLoaded()
        weights = {name: _unloaded(backend, tensor) for name, tensor in stored.items()}
        held = [tensor for tensor in stored.values() if not is_large_table(tensor)]
        self._weight_bytes = sum(tensor.nbytes for tensor in held)
        self._small_bytes = _small_tensor_bytes(list(weights.values()))
        tensors = _UnreadTensors(weights, config.norm_epsilon)
        self._layout = CacheLayout(settings.cache_dtype)
        adapter = None
        if lora is not None:
            adapter = AdapterWeights(lora, settings.cache_dtype, config.expert_gate)
        adapted = replace(tensors, adapter=adapter)
        self._decoder = build_decoder(config, adapted, config.context, self._layout)
        self._mtp_step = Recorder(None, settings.dtype)
        if mtp is not None:
            layer = build_mtp_layer(config, mtp.mixer, tensors, config.context, self._layout)
            self._mtp_step = layer.dry_run(settings.dtype)
        self._output = output_linear(adapted)
        self.adapter_bytes = 0 if adapter is None else adapter.nbytes
        self._steps = cache(self._largest_step)
        self._workspaces = cache(self._workspace)

    def cache_bytes(self, context: int, has_checkpoint: bool) -> int:
        """The KV cache and the recurrent states."""
        return self._layout.most_bytes(context, self._step(context).tokens, has_checkpoint)

    def cpu_working_bytes(self, context: int) -> int:
        logit_bytes = _SAMPLING_COPIES * self._config.vocabulary * _FLOAT_BYTES
        return self._step_bytes(context) + logit_bytes

    def gpu_working_bytes(self, context: int) -> int:
        """All but the workspace."""
        config = self._config
        row_bytes = (
            config.vocabulary * _FLOAT_BYTES + config.width * ITEM_BYTES[self._settings.dtype]
        )
        if isinstance(self._output.weight, AdaptedWeight):
            # cuBLAS's product gets a temporary, from which it is added to the adapter's.
            row_bytes *= 2
        if (rows := self._output.output_size()) > config.vocabulary:
            row_bytes += rows * _FLOAT_BYTES
        # One more row suppresses tokens.
        return self._step_bytes(context) + (rows_at_once(config) + 1) * row_bytes

    def gpu_workspace(self, context: int, arch: int) -> WorkspaceSize:
        return self._workspaces(self._step(context).tokens, arch)

    def _workspace(self, context: int, arch: int) -> WorkspaceSize:
        dtype = self._settings.dtype
        operators = self._step(context).recorder.operators + self._mtp_step.operators
        # Only in float32 does so short a batch as the output layer's go through cuBLAS.
        if dtype == "float32":
            row = np.zeros((1, 1), np.float32)
            operators = [*operators, Matmul(replace(self._output, bias=None), row, row)]
        return workspace_size(operators, dtype, arch)

    def _step_bytes(self, context: int) -> int:
        step = self._step(context)
        # A prompt's last chunk has inputs of its own.
        input_bytes = 2 * sum(array.nbytes for array in step.inputs.arrays)
        return step.recorder.peak_bytes + input_bytes + self._small_bytes + self._draft_bytes()

    def _draft_bytes(self) -> int:
        """The MTP layer's activations, and what recurrent layers save in order to go back."""
        saved_inputs = MOST_DRAFT_STEP_TOKENS * self._layout.recurrent_input_size
        saved_bytes = saved_inputs * ITEM_BYTES[self._settings.dtype]
        return self._mtp_step.peak_bytes + saved_bytes + self._layout.state_size * STATE_ITEM_BYTES

    def _step(self, context: int) -> DryRun:
        return self._steps(min(context, self._settings.most_tokens))

    def _largest_step(self, context: int) -> DryRun:
        return largest_step(self._decoder, self._settings, self._weight_bytes, context)


def _unloaded(backend: Backend, tensor: Tensor) -> Weight:
    selection = Selection(Placement(Part.of(tensor), "raw", ""), range(tensor.experts))
    return Weight(backend, selection, tensor.shape)


def _small_tensor_bytes(weights: Sequence[Weight]) -> int:
    """Operators take norms and biases as copies in float32."""
    small = (weight for weight in weights if len(weight.shape) == 1 or weight.name.endswith("bias"))
    return sum(math.prod(weight.shape) * _FLOAT_BYTES for weight in small)
