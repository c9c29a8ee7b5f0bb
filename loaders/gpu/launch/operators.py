"""Launch the kernels of the engine's operators, but for the matmuls, routers and attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.sizes import ceil_div, round_up
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.catalog import WARP, Kernel
from qpack.loaders.gpu.runtime.device import Array2D, Dim3, Stream
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.operators.activations import Activation
from qpack.loaders.operators.attention import RopeStore
from qpack.loaders.operators.base import Floats, Operator
from qpack.loaders.operators.elementwise import (
    EPSILON,
    ClipLength,
    Dot,
    GatedNormalize,
    KeepRows,
    MixResiduals,
    Norm,
    Normalize,
    Pointwise,
)
from qpack.loaders.operators.indexer import ChooseBlocks, IndexStore, ScoreBlocks
from qpack.loaders.operators.moe import SumExperts, SumWithShared
from qpack.loaders.operators.recurrent import STATE_COLUMNS, Conv, DeltaRule
from . import operator_structs as structs
from .arguments import GATE_CODES, MAX_SEGMENTS, struct
from .operator_structs import batch_fields, norm_fields, table_view_fields, view_fields

_THREADS = 256
_MOST_THREADS = 1024
_REDUCED_BY_A_THREAD = 4
# The delta rule takes this many of a batch's sequences side by side.
_PARALLEL_RUNS = 16
# The most thread blocks that share out the scoring of the indexer's blocks, in one launch.
_SCORING_BLOCKS = 512


class Launch(NamedTuple):
    """A kernel whose one argument is the struct `task`."""

    kernel: Kernel
    grid: Dim3
    threads: int
    task: NDArray[np.void]
    shared_bytes: int = 0

    def queue(self, stream: Stream) -> None:
        block = (self.threads, 1, 1)
        arguments = (self.task,)
        stream.device.launch(
            stream.handle, self.kernel, self.grid, block, arguments, self.shared_bytes
        )


def launch_of(memory: GpuMemory, operator: Operator) -> Launch:
    match operator:
        case Normalize(x=x, norm=norm, out=out):
            return _normalize(memory, x, norm, out, operator.residual, None, operator.scale)
        case GatedNormalize(x=x, norm=norm, gate=gate):
            return _normalize(memory, x, norm, x, None, gate, 1.0, operator.activation)
        case Pointwise():
            return _pointwise(memory, operator)
        case Dot():
            return _dot(memory, operator)
        case ClipLength():
            return _clip_length(memory, operator)
        case MixResiduals():
            return _mix_residuals(memory, operator)
        case IndexStore() | ScoreBlocks() | ChooseBlocks():
            return _indexer(memory, operator)
        case KeepRows(x=x, ids=ids):
            fields = {"x": view_fields(memory, x), "ids": memory.address(ids), "count": len(ids)}
            grid = (ceil_div(x.shape[1], _THREADS), 1, 1)
            return Launch(catalog.KEEP_ROWS, grid, _THREADS, struct(structs.KEEP_ROWS, **fields))
        case SumExperts():
            return _sum_experts(memory, operator, None)
        case SumWithShared():
            return _sum_experts(memory, operator.routed, operator)
        case RopeStore():
            return _rope_store(memory, operator)
        case Conv():
            return _conv(memory, operator)
        case DeltaRule():
            return _delta_rule(memory, operator)
    raise TypeError(f"{type(operator).__name__} has no kernel")


def normalize_table(memory: GpuMemory, x: Floats, norm: Norm, out: Array2D) -> Launch:
    """A norm whose result is a temporary of the backend's."""
    return _normalize(memory, x, norm, out, None, None, 1.0)


def _normalize(
    memory: GpuMemory,
    x: Floats,
    norm: Norm,
    out: Floats | Array2D,
    residual: Floats | None,
    gate: Floats | None,
    scale: float,
    activation: Activation | None = None,
) -> Launch:
    task = struct(
        structs.NORMALIZE,
        x=view_fields(memory, x),
        out=table_view_fields(out) if isinstance(out, Array2D) else view_fields(memory, out),
        residual=view_fields(memory, residual),
        gate=view_fields(memory, gate),
        norm=norm_fields(memory, norm),
        activation=structs.ACTIVATION_CODES[activation],
        weight_stride=x.shape[-1] if norm.weights.ndim == 2 else 0,
        scale=scale,
    )
    return Launch(catalog.NORMALIZE, (len(x), _heads(x), 1), _threads_to_reduce(x), task)


def _threads_to_reduce(x: Floats) -> int:
    """For a thread block that sums over the last axis."""
    return min(round_up(ceil_div(x.shape[-1], _REDUCED_BY_A_THREAD), WARP), _MOST_THREADS)


def _dot(memory: GpuMemory, dot: Dot) -> Launch:
    view = partial(view_fields, memory)
    vectors = np.broadcast_to(dot.vector, dot.x.shape)
    task = struct(structs.DOT, x=view(dot.x), vector=view(vectors), out=view(dot.out))
    return Launch(catalog.DOT, (len(dot.x), 1, 1), _threads_to_reduce(dot.x), task)


def _clip_length(memory: GpuMemory, clip: ClipLength) -> Launch:
    x = clip.x
    task = struct(
        structs.CLIP_LENGTH,
        x=view_fields(memory, x),
        factors=view_fields(memory, clip.factors),
        weights=memory.address(clip.weights),
        limit=clip.limit,
        epsilon=EPSILON,
    )
    return Launch(catalog.CLIP_LENGTH, (len(x), _heads(x), 1), _threads_to_reduce(x), task)


def _mix_residuals(memory: GpuMemory, mix: MixResiduals) -> Launch:
    view = partial(view_fields, memory)
    task = struct(
        structs.MIX_RESIDUALS,
        states=view(mix.states),
        queries=view(mix.queries),
        out=view(mix.out),
        epsilon=EPSILON,
    )
    grid = (len(mix.out), len(mix.queries), 1)
    shared_bytes = 8 * _heads(mix.states)
    return Launch(catalog.MIX_RESIDUALS, grid, _threads_to_reduce(mix.out), task, shared_bytes)


def _indexer(memory: GpuMemory, operator: IndexStore | ScoreBlocks | ChooseBlocks) -> Launch:
    view = partial(view_fields, memory)
    cache = operator.cache
    task_of = partial(
        struct,
        batch=batch_fields(memory, operator.batch),
        cache=(cache.offset, cache.size, cache.block_tokens, cache.kept_blocks),
    )
    if isinstance(operator, IndexStore):
        task = task_of(
            structs.INDEX_STORE,
            queries=view(operator.queries),
            keys=view(operator.keys),
            query_norm=norm_fields(memory, operator.query_norm),
            key_norm=norm_fields(memory, operator.key_norm),
            rotation=structs.rotation_fields(memory, operator.rotation),
            block_rotation=structs.rotation_fields(memory, operator.block_rotation),
        )
        grid = (operator.batch.size, _heads(operator.queries) + 1, 1)
        return Launch(catalog.INDEX_STORE, grid, WARP, task)
    tokens, blocks = operator.scores.shape
    task_of = partial(task_of, first=operator.first, scores=view(operator.scores))
    if isinstance(operator, ScoreBlocks):
        task = task_of(structs.SCORE_BLOCKS, queries=view(operator.queries))
        splits = min(ceil_div(blocks, _THREADS // WARP), ceil_div(_SCORING_BLOCKS, tokens))
        return Launch(catalog.SCORE_BLOCKS, (tokens, splits, 1), _THREADS, task)
    mask = operator.mask
    task = task_of(
        structs.CHOOSE_BLOCKS, mask=memory.address(mask), mask_words=structs.mask_words(mask)
    )
    return Launch(catalog.CHOOSE_BLOCKS, (tokens, 1, 1), _threads_to_reduce(operator.scores), task)


def _pointwise(memory: GpuMemory, operator: Pointwise) -> Launch:
    view = partial(view_fields, memory)
    out = operator.out
    task = struct(
        structs.POINTWISE,
        x=view(operator.x),
        out=view(out),
        factor=view(operator.factor),
        residual=view(operator.residual),
        activation=structs.ACTIVATION_CODES[operator.activation],
        scale=operator.scale,
        input_scale=operator.input_scale,
    )
    threads = min(round_up(out.shape[-1], WARP), _THREADS)
    grid = (len(out), _heads(out), ceil_div(out.shape[-1], threads))
    return Launch(catalog.POINTWISE, grid, threads, task)


def _sum_experts(memory: GpuMemory, routed: SumExperts, fused: SumWithShared | None) -> Launch:
    view = partial(view_fields, memory)
    task = struct(
        structs.SUM_EXPERTS,
        terms=view(routed.terms),
        gates=view(routed.gates),
        out=view(routed.out),
        residual=view(routed.residual),
        shared=view(fused.shared if fused else None),
        x=view(fused.gate.x if fused else None),
        gate=memory.address(fused.gate.vector if fused else None),
        scale=routed.scale,
    )
    return Launch(catalog.SUM_EXPERTS, _grid_of_rows(*routed.out.shape), _THREADS, task)


def _rope_store(memory: GpuMemory, operator: RopeStore) -> Launch:
    buffers = (operator.queries, operator.keys, operator.values)
    task = struct(
        structs.ROPE_STORE,
        batch=batch_fields(memory, operator.batch),
        cache=structs.layer_fields(operator.cache),
        queries=view_fields(memory, operator.queries),
        keys=view_fields(memory, operator.keys),
        values=view_fields(memory, operator.values),
        query_norm=norm_fields(memory, operator.query_norm),
        key_norm=norm_fields(memory, operator.key_norm),
        value_norm=norm_fields(memory, operator.value_norm),
        rotation=structs.rotation_fields(memory, operator.rotation),
    )
    heads = sum(_heads(buffer) for buffer in buffers if buffer is not None)
    return Launch(catalog.ROPE_STORE, (operator.batch.size, heads, 1), WARP, task)


def _conv(memory: GpuMemory, conv: Conv) -> Launch:
    task = struct(
        structs.CONV,
        batch=batch_fields(memory, conv.batch),
        offset=conv.offset,
        x=view_fields(memory, conv.x),
        out=view_fields(memory, conv.out),
        weights=memory.address(conv.weights),
        taps=len(conv.weights),
        activation=structs.ACTIVATION_CODES[conv.activation],
        scale=conv.scale,
        dynamic=view_fields(memory, conv.dynamic),
    )
    return Launch(catalog.CONV, _grid_of_rows(*conv.out.shape), _THREADS, task)


def _delta_rule(memory: GpuMemory, rule: DeltaRule) -> Launch:
    view = partial(view_fields, memory)
    task = struct(
        structs.DELTA_RULE,
        batch=batch_fields(memory, rule.batch),
        offset=rule.offset,
        queries=view(rule.queries),
        keys=view(rule.keys),
        values=view(rule.values),
        beta=view(rule.beta),
        alpha=view(rule.alpha),
        out=view(rule.out),
        a=memory.address(rule.a),
        dt_bias=memory.address(rule.dt_bias),
        key_heads=memory.address(rule.key_heads),
        epsilon=rule.epsilon,
    )
    tokens, heads, size = rule.values.shape
    grid = (ceil_div(size, STATE_COLUMNS), heads, min(tokens, _PARALLEL_RUNS))
    return Launch(catalog.delta_rule_kernel(size), grid, catalog.DELTA_RULE_THREADS, task)


@dataclass(frozen=True)
class Epilogue:
    """What a matmul could not fuse. epilogue.cu explains the fields.

    `splits` has the rows of each fused matrix.
    """

    product: Array2D
    out: Array2D
    splits: Sequence[int]
    bias: Array2D | None = None
    scales: Array2D | None = None
    gate: str | None = None
    scale: float = 1.0
    residual: Array2D | None = None
    experts: Array2D | None = None
    factors: Array2D | None = None

    def launch(self) -> Launch:
        ends = list(accumulate(self.splits))
        task = struct(
            structs.EPILOGUE,
            product=table_view_fields(self.product),
            out=table_view_fields(self.out),
            residual=table_view_fields(self.residual),
            experts=_address(self.experts),
            factors=_address(self.factors),
            bias=_address(self.bias),
            scales=_address(self.scales),
            matrix_ends=ends + ends[-1:] * (MAX_SEGMENTS - len(ends)),
            expert_count=self.scales.cols if self.scales else 0,
            gate=GATE_CODES[self.gate],
            scale=self.scale,
        )
        return Launch(catalog.EPILOGUE, _grid_of_rows(self.out.rows, self.out.cols), _THREADS, task)


def _address(table: Array2D | None) -> int:
    return table.address if table else 0


def _heads(buffer: Floats) -> int:
    return buffer.shape[1] if buffer.ndim == 3 else 1


def _grid_of_rows(rows: int, cols: int) -> Dim3:
    return rows, ceil_div(cols, _THREADS), 1
