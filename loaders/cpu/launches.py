"""Turns each of the engine's operators into a kernel of the CPU's and its struct."""

import ctypes
from ctypes import addressof
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from qpack.loaders.core.weight import FusedWeight
from qpack.loaders.operators.attention import Attend, RopeStore, Rotation
from qpack.loaders.operators.base import Floats, Operator
from qpack.loaders.operators.batch import Batch, KvLayer
from qpack.loaders.operators.dequantize import Dequantize
from qpack.loaders.operators.elementwise import (
    EPSILON,
    ClipLength,
    Dot,
    KeepRows,
    MixResiduals,
    Norm,
    Normalize,
    Pointwise,
)
from qpack.loaders.operators.indexer import ChooseBlocks, IndexStore, ScoreBlocks
from qpack.loaders.operators.matmul import Linear, Matmul, RoutedMatmul, Rows
from qpack.loaders.operators.moe import Route, SumExperts
from qpack.loaders.operators.recurrent import Conv, DeltaRule
from . import operator_structs as structs
from .driver import FusedMatrices, pointer
from .structs import GATES, CpuMatrix, Lookup, Threads


class Launch(NamedTuple):
    """`kernel` names an export. `memory` is what `task` points to beside its operator's buffers."""

    kernel: str
    task: ctypes.Structure
    memory: object = None


def weight_of(operator: Operator) -> FusedWeight | None:
    match operator:
        case Rows():
            return operator.table
        case Matmul() | RoutedMatmul():
            return operator.linear.weight
    return None


def matmul_launch(operator: Operator, matrices: FusedMatrices, threads: Threads) -> Launch:
    """For an operator that reads a weight, which `matrices` gives to the kernels."""
    match operator:
        case Rows(ids=ids, out=out):
            table = (addressof(matrices.matrices), matrices.cols)
            lookup = Lookup(addressof(threads), *table, pointer(ids), len(ids), pointer(out))
            return Launch("look_up", lookup, matrices)
        case Matmul(norm=norm):
            fields = {
                "norm": None if norm is None else pointer(norm.weights),
                "epsilon": 0.0 if norm is None else norm.epsilon,
                "scale": operator.scale,
                "residual": pointer(operator.residual),
            }
        case RoutedMatmul():
            fields = {"ids": pointer(operator.ids), "factors": pointer(operator.weights)}
        case _:
            raise TypeError(f"{type(operator).__name__} reads no weight")
    matrices = _with_scales(matrices, operator.linear)
    arguments = matrices.arguments(
        threads,
        x=pointer(operator.x),
        inputs=operator.x.size // matrices.cols,
        out=pointer(operator.out),
        outputs=operator.out.size // operator.out.shape[-1],
        bias=pointer(operator.linear.bias),
        gate=GATES.index(operator.gate),
        **fields,
    )
    return Launch("multiply", arguments, matrices)


def dequantize_launch(operator: Dequantize, kernel: int, threads: Threads) -> Launch:
    """`kernel` is the address of the `Kernel` for its format."""
    rows, cols = operator.out.shape
    matrix = CpuMatrix(kernel, pointer(operator.blocks), operator.blocks.nbytes, rows)
    ids = np.arange(rows, dtype=np.int64)
    table = (addressof(matrix), cols)
    lookup = Lookup(addressof(threads), *table, pointer(ids), rows, pointer(operator.out))
    return Launch("look_up", lookup, (matrix, ids))


def _with_scales(fused: FusedMatrices, linear: Linear) -> FusedMatrices:
    if linear.scales is None:
        return fused
    scaled = [
        CpuMatrix(matrix.kernel, matrix.bytes, matrix.expert_bytes, matrix.rows, pointer(scales))
        for matrix, scales in zip(fused.matrices, linear.scales, strict=True)
    ]
    return FusedMatrices(scaled, fused.cols, fused.experts)


def attention_launch(operator: RopeStore | Attend, threads: Threads) -> Launch:
    common = (addressof(threads), _batch(operator.batch), _layer(operator.cache))
    if isinstance(operator, Attend):
        return _attend_launch(operator, common)
    heads = map(_view, (operator.queries, operator.keys, operator.values))
    norms = map(_norm, (operator.query_norm, operator.key_norm, operator.value_norm))
    task = structs.RopeStore(*common, *heads, *norms, _rotation(operator.rotation))
    return Launch("rope_store", task)


def _attend_launch(attend: Attend, common: tuple[object, ...]) -> Launch:
    task = structs.Attend(
        *common,
        queries=_view(attend.queries),
        out=_view(attend.out),
        scale=attend.scale,
        score_cap=attend.score_cap or 0.0,
        sinks=_view(attend.token_sinks),
        relative_queries=_view(attend.relative_queries),
        relative_keys=pointer(attend.relative_keys),
        relative_extent=attend.relative_extent,
        block_mask=pointer(attend.block_mask),
        mask_bytes=0 if attend.block_mask is None else attend.block_mask.strides[0],
        block_tokens=attend.block_tokens,
    )
    return Launch("attend", task)


def other_launch(operator: Operator, threads: Threads) -> Launch:
    """For an operator that reads neither a weight nor the KV cache."""
    pool = addressof(threads)
    match operator:
        case Normalize(x=x, out=out):
            views = map(_view, (x, out, operator.residual))
            task = structs.Normalize(pool, len(out), *views, _norm(operator.norm), operator.scale)
            task.weight_stride = _row_stride(operator.norm.weights)
            return Launch("normalize", task)
        case Pointwise(x=x, out=out):
            views = map(_view, (x, out, operator.factor, operator.residual))
            activation = structs.ACTIVATIONS.index(operator.activation)
            scales = (operator.scale, operator.input_scale)
            return Launch(
                "pointwise", structs.Pointwise(pool, len(out), *views, activation, *scales)
            )
        case Dot(x=x, vector=vector, out=out):
            pointers = map(pointer, (x, vector, out))
            return Launch("dot", structs.Dot(pool, *x.shape, *pointers, _row_stride(vector)))
        case ClipLength(x=x):
            views = map(_view, (x, operator.factors))
            clip = (pointer(operator.weights), operator.limit, EPSILON)
            return Launch("clip_length", structs.ClipLength(pool, len(x), *views, *clip))
        case MixResiduals(states=states, queries=queries, out=out):
            views = map(_view, (states, out))
            mix = structs.MixResiduals(pool, len(out), *views, pointer(queries), EPSILON)
            return Launch("mix_residuals", mix)
        case IndexStore() | ScoreBlocks() | ChooseBlocks():
            return _indexer_launch(operator, pool)
        case KeepRows(x=x, ids=ids):
            return Launch(
                "keep_rows", structs.KeepRows(pointer(x), x.shape[1], pointer(ids), len(ids))
            )
        case Route():
            return _route_launch(operator, pool)
        case SumExperts(terms=terms):
            inputs = (
                pointer(terms),
                pointer(operator.gates),
                pointer(operator.residual),
                operator.scale,
            )
            return Launch(
                "sum_experts",
                structs.SumExperts(pool, *terms.shape, *inputs, pointer(operator.out)),
            )
        case Conv():
            return _conv_launch(operator, pool)
        case DeltaRule():
            return _delta_rule_launch(operator, pool)
    raise TypeError(f"{type(operator).__name__} has no kernel")


def _indexer_launch(operator: IndexStore | ScoreBlocks | ChooseBlocks, pool: int) -> Launch:
    common = (pool, _batch(operator.batch), structs.IndexLayer(**asdict(operator.cache)))
    if isinstance(operator, IndexStore):
        views = map(_view, (operator.queries, operator.keys))
        norms = map(_norm, (operator.query_norm, operator.key_norm))
        rotations = map(_rotation, (operator.rotation, operator.block_rotation))
        return Launch("index_store", structs.IndexStore(*common, *views, *norms, *rotations))
    tokens = (operator.first, len(operator.scores))
    scores = _view(operator.scores)
    if isinstance(operator, ScoreBlocks):
        queries = _view(operator.queries)
        return Launch("score_blocks", structs.ScoreBlocks(*common, *tokens, queries, scores))
    mask = (pointer(operator.mask), operator.mask.strides[0])
    return Launch("choose_blocks", structs.ChooseBlocks(*common, *tokens, scores, *mask))


def _route_launch(route: Route, pool: int) -> Launch:
    rule = route.rule
    tokens, experts = route.logits.shape
    merits = np.zeros((tokens, rule.groups), np.float32)
    task = structs.Route(
        threads=pool,
        tokens=tokens,
        experts=experts,
        logits=pointer(route.logits),
        correction=pointer(route.correction),
        least_sum=route.least_sum,
        merits=pointer(merits),
        ids=pointer(route.ids),
        weights=pointer(route.weights),
        **rule._asdict(),
    )
    return Launch("route", task, merits)


def _conv_launch(conv: Conv, pool: int) -> Launch:
    task = structs.Conv(
        threads=pool,
        batch=_batch(conv.batch),
        offset=conv.offset,
        x=_view(conv.x),
        out=_view(conv.out),
        weights=pointer(conv.weights),
        taps=len(conv.weights),
        activation=structs.ACTIVATIONS.index(conv.activation),
        scale=conv.scale,
        dynamic=_view(conv.dynamic),
    )
    return Launch("conv", task)


def _delta_rule_launch(rule: DeltaRule, pool: int) -> Launch:
    views = map(_view, (rule.queries, rule.keys, rule.values, rule.beta, rule.alpha, rule.out))
    by_head = (pointer(rule.a), pointer(rule.dt_bias), pointer(rule.key_heads))
    task = structs.DeltaRule(pool, _batch(rule.batch), rule.offset, *views, *by_head, rule.epsilon)
    return Launch("delta_rule", task)


def _view(buffer: Floats | None) -> structs.View:
    """A buffer without heads has one."""
    if buffer is None:
        return structs.View()
    heads = buffer if buffer.ndim == 3 else buffer[:, None]
    strides = (stride // heads.itemsize for stride in heads.strides[:2])
    return structs.View(pointer(heads), *heads.shape[1:], *strides)


def _norm(norm: Norm | None) -> structs.Norm:
    if norm is None:
        return structs.Norm()
    return structs.Norm(pointer(norm.weights), pointer(norm.bias), norm.epsilon)


def _row_stride(rows: Floats) -> int:
    """0 for a vector, which then stands for every row."""
    return rows.shape[1] if rows.ndim == 2 else 0


def _rotation(rotation: Rotation | None) -> structs.Rotation:
    if rotation is None:
        return structs.Rotation()
    pairs = rotation.angles.shape[1] // 2
    return structs.Rotation(
        pointer(rotation.angles), pairs, rotation.first, rotation.is_interleaved
    )


def _batch(batch: Batch) -> structs.Batch:
    return structs.Batch(pointer(batch.records), batch.size)


def _layer(layer: KvLayer) -> structs.KvLayer:
    return structs.KvLayer(layer.heads, layer.offset, layer.window or 0)
