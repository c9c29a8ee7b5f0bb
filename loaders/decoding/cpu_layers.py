"""Turns a transformers layer into direct calls of the CPU kernels, on its modules' memory."""

from collections.abc import Callable
from ctypes import addressof
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from qpack.loaders.cpu.driver import Function, pointer, run
from qpack.loaders.cpu.matrices import BoundMatrices, CpuExperts, CpuMatrices
from qpack.loaders.cpu.structs import GATES, Attention, Choice, ExpertSum, Threads
from qpack.loaders.hf.experts import AdaptableExperts
from qpack.loaders.hf.router import Router
from qpack.loaders.torch.experts import RoutedLinear
from qpack.loaders.torch.modules import Linear
from qpack.loaders.torch.stored import StoredWeight
from .rotation import heads_of

Call: TypeAlias = Callable[[], object]
Floats: TypeAlias = NDArray[np.float32]


class NeedsTorchError(Exception):
    """The module must run its own forward pass, for example because it has an adapter or a hook."""


@dataclass
class Buffers:
    """Scratch arrays for one forward pass. Kernel calls hold raw addresses, so keep this alive."""

    threads: Threads
    position: NDArray[np.int64]
    angles: Floats
    _arrays: dict[object, NDArray[Any]] = field(default_factory=dict)

    def floats(self, name: str, *shape: int, dtype: type = np.float32) -> NDArray[Any]:
        """Layers that ask for the same name and shape get the same array."""
        if (name, shape) not in self._arrays:
            self._arrays[name, shape] = np.empty(shape, dtype)
        return self._arrays[name, shape]


class Matmul:
    """The matmul of a Linear, a router or expert weights, with any RMSNorm as its prologue."""

    def __init__(self, module: Any, norm: nn.Module | None = None) -> None:
        if not (type(module) is Linear or isinstance(module, RoutedLinear | Router)):
            raise NeedsTorchError
        weight = StoredWeight.of(*module._stored())
        matrices = weight._expert_matrices if len(weight.shape) == 3 else weight._matrices
        if not isinstance(matrices, CpuMatrices | CpuExperts):
            raise NeedsTorchError
        self.bound: BoundMatrices = matrices.bound
        self._bias, self._norm = _values_of(module.bias), _norm_weights(norm)
        self._epsilon = getattr(norm, "eps", 0.0)

    def call(self, buffers: Buffers, x: Floats, out: Floats, **fields: object) -> Call:
        """Prepare a kernel call from `x` to `out`. `fields` are further fields of `Product`."""
        fields |= {"x": pointer(x), "inputs": len(x), "out": pointer(out), "outputs": len(out)}
        fields |= {"bias": pointer(self._bias), "norm": pointer(self._norm)}
        task = self.bound.product(buffers.threads, epsilon=self._epsilon, **fields)
        return partial(run, self.bound.engine.driver.multiply, task)


class CpuLayer:
    """One transformer layer as CPU kernel calls.

    Raises NeedsTorchError if the kernels cannot run its attention. The MLP can fall back to torch.
    """

    def __init__(self, layer: Any, config: Any, gate: str | None) -> None:
        attention = layer.self_attn
        self.heads, self._score_scale = heads_of(attention, config), attention.scaling
        self.qkv = Matmul(attention.qkv_proj, layer.input_layernorm)
        self._output, self._scale = (
            Matmul(attention.o_proj),
            getattr(config, "residual_multiplier", 1.0),
        )
        self._head_norms = [
            _norm_weights(getattr(attention, n, None)) for n in ("q_norm", "k_norm")
        ]
        mlp = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        norm = layer.post_attention_layernorm
        self._mlp: _TorchMlp | _DenseMlp | _ExpertMlp
        try:
            is_moe = hasattr(mlp, "experts")
            self._mlp = _ExpertMlp(mlp, norm) if is_moe else _DenseMlp(mlp, norm, gate)
        except NeedsTorchError:
            self._mlp = _TorchMlp(mlp, norm)
        matmuls = [self.qkv, self._output, *self._mlp.matmuls]
        self._holds = [one.bound.hold for one in matmuls]
        self.watches = {watch for one in matmuls for watch in one.bound.watches}

    def hold(self) -> object:
        """Raises if the model is closed. The result keeps the weights' memory from being freed."""
        return [hold() for hold in self._holds]

    def attention_calls(
        self, buffers: Buffers, x: Floats, attend: Function, cache: NDArray[Any]
    ) -> list[Call]:
        heads = self.heads
        qkv = buffers.floats("qkv", len(x), self.qkv.bound.rows)
        attended = buffers.floats("attended", len(x), heads.queries * heads.size)
        task = Attention(
            *(addressof(buffers.threads), pointer(qkv), len(x), pointer(buffers.position)),
            *(heads.queries, heads.keys, heads.interleaved, pointer(buffers.angles)),
            *map(pointer, self._head_norms),
            *(heads.epsilon, self._score_scale, pointer(cache), pointer(attended)),
        )
        return [
            self.qkv.call(buffers, x, qkv),
            partial(run, attend, task),
            self._output.call(buffers, attended, x, residual=pointer(x), scale=self._scale),
        ]

    def mlp_calls(self, buffers: Buffers, x: Floats) -> list[Call]:
        return self._mlp.calls(buffers, x, self._scale)


class _DenseMlp:
    def __init__(self, mlp: Any, norm: nn.Module, gate: str | None) -> None:
        self.matmuls = [Matmul(mlp.gate_up_proj, norm), Matmul(mlp.down_proj)]
        self._gate = GATES.index(gate)

    def calls(self, buffers: Buffers, x: Floats, scale: float) -> list[Call]:
        gate_up, down = self.matmuls
        inner = buffers.floats("inner", len(x), down.bound.cols)
        return [
            gate_up.call(buffers, x, inner, gate=self._gate),
            down.call(buffers, inner, x, residual=pointer(x), scale=scale),
        ]


class _ExpertMlp:
    """A softmax router and its experts, with no shared expert."""

    def __init__(self, mlp: Any, norm: nn.Module) -> None:
        experts = mlp.experts
        router, *others = (child for child in mlp.children() if child is not experts)
        if others or not (isinstance(router, Router) and type(experts) is AdaptableExperts):
            raise NeedsTorchError
        if not router.is_plain_softmax or router.is_changed or experts.is_changed or experts.group:
            raise NeedsTorchError
        self._router, self._gate = router, GATES.index(experts.gate)
        self.matmuls = [Matmul(router, norm), Matmul(experts.gate_up, norm), Matmul(experts.down)]

    def calls(self, buffers: Buffers, x: Floats, scale: float) -> list[Call]:
        (router, gate_up, down), (tokens, width) = self.matmuls, x.shape
        chosen, driver, threads = self._router.top_k, router.bound.engine.driver, buffers.threads
        logits = buffers.floats("logits", tokens, router.bound.rows)
        ids = pointer(buffers.floats("ids", tokens, chosen, dtype=np.int64))
        weights = pointer(buffers.floats("weights", tokens, chosen))
        inner = buffers.floats("inner", tokens * chosen, down.bound.cols)
        terms = buffers.floats("terms", tokens * chosen, width)
        how = (chosen, self._router.choice.normalizes)
        choice = Choice(addressof(threads), pointer(logits), *logits.shape, *how, ids, weights)
        total = ExpertSum(
            addressof(threads), pointer(terms), tokens, chosen, width, scale, pointer(x)
        )
        return [
            router.call(buffers, x, logits),
            partial(run, driver.choose_experts, choice),
            gate_up.call(buffers, x, inner, gate=self._gate, ids=ids),
            down.call(buffers, inner, terms, ids=ids, factors=weights),
            partial(run, driver.add_experts, total),
        ]


class _TorchMlp:
    def __init__(self, mlp: nn.Module, norm: nn.Module) -> None:
        self._mlp, self._norm = mlp, norm
        self.matmuls: list[Matmul] = []

    def calls(self, buffers: Buffers, x: Floats, scale: float) -> list[Call]:
        hidden = torch.from_numpy(x)[None]
        return [lambda: hidden.add_(self._mlp(self._norm(hidden)), alpha=scale)]


def _norm_weights(norm: Any) -> Floats | None:
    if norm is not None and type(norm) is not nn.RMSNorm:
        raise NeedsTorchError
    return None if norm is None else _values_of(norm.weight)


def _values_of(tensor: torch.Tensor | None) -> Floats | None:
    if tensor is not None and tensor.dtype != torch.float32:
        raise NeedsTorchError
    return None if tensor is None else tensor.detach().contiguous().numpy()
