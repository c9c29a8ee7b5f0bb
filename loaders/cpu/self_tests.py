"""Small problems that a kernel must get right before it is used. NumPy gives the answers."""

from ctypes import addressof
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import FLOAT_DTYPES, decode, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.loaders.quant.samples import random_blocks
from .driver import Driver, Function, FusedMatrices, pointer, run
from .kv_cache import empty_kv_cache
from .structs import GATES, Attention, Choice, ExpertSum, Matrix

# Sizes that end in the middle of a tile and of a panel, and batches for each method of a kernel.
_ROWS, _COLS, _BATCHES = 22, 768, (1, 3, 13)
TOLERANCES = {"exact": 1e-5, "int8": 3e-2, "float32": 1e-5, "float16": 3e-3}


def _is_close(found: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return bool((errors <= tolerance).all())


def _sample(format: str, random: np.random.Generator) -> tuple[Bytes, NDArray[np.float32]]:
    """A matrix's bytes in a layout or a dtype, and its values."""
    if layout := LAYOUTS.get(format):
        kind = type_by_name(layout.contract.type)
        held = blocks = random_blocks(kind, _ROWS, _COLS, random)
        if layout.variant != RAW:
            tiling = tiling_of(layout, _ROWS, _COLS)
            held = tiling.apply(blocks, range(tiling.tile_rows))
    else:
        kind = type_by_name(next(name for name, one in FLOAT_DTYPES.items() if one == format))
        numbers = random.standard_normal((_ROWS, _COLS), np.float32)
        held = blocks = gguf.quantize(numbers, gguf.GGMLQuantizationType(kind.id)).view(np.uint8)
    return held, decode(kind, blocks).reshape(_ROWS, _COLS)


def matmul_is_right(driver: Driver, kernel: int, format: str, activations: str) -> bool:
    random, threads = np.random.default_rng(0), driver.threads(1)
    held, values = _sample(format, random)
    fused = FusedMatrices([Matrix(kernel, pointer(held), held.nbytes, _ROWS)], _COLS)
    rows = np.zeros_like(values)
    driver.dequantize(threads, fused.matrices[0], np.arange(_ROWS), rows)
    results = [np.array_equal(rows, values)]
    for batch in _BATCHES:
        x = random.standard_normal((batch, _COLS), np.float32)
        y, expected = (
            np.zeros((batch, _ROWS), np.float32),
            np.einsum("tc,rc->tr", x, values, dtype=float),
        )
        task = fused.product(threads, x=pointer(x), inputs=batch, out=pointer(y), outputs=batch)
        run(driver.multiply, task)
        results.append(_is_close(y, expected, TOLERANCES[activations]))
    gated, (gate, up) = np.zeros((batch, _ROWS // 2), np.float32), np.split(y.astype(float), 2, 1)
    task.out, task.gate = pointer(gated), GATES.index("silu")
    run(driver.multiply, task)
    results.append(_is_close(gated, gate * (1 + np.tanh(gate / 2)) / 2 * up, TOLERANCES["exact"]))
    return all(results)


def router_is_right(driver: Driver) -> bool:
    random, threads, (tokens, experts, chosen) = (
        np.random.default_rng(0),
        driver.threads(1),
        (2, 21, 3),
    )
    logits = random.standard_normal((tokens, experts), np.float32)
    ids, weights = np.zeros((tokens, chosen), np.int64), np.zeros((tokens, chosen), np.float32)
    sizes = (tokens, experts, chosen, False)
    choice = Choice(addressof(threads), pointer(logits), *sizes, pointer(ids), pointer(weights))
    run(driver.choose_experts, choice)
    terms, total = random.standard_normal((tokens, chosen, experts), np.float32), logits.copy()
    sizes_of_sum = (tokens, chosen, experts, 0.5)
    run(
        driver.add_experts,
        ExpertSum(addressof(threads), pointer(terms), *sizes_of_sum, pointer(total)),
    )
    best = np.argsort(-logits)[:, :chosen]
    return (
        np.array_equal(ids, best)
        and _is_close(weights, np.take_along_axis(_softmax(logits), best, 1), TOLERANCES["exact"])
        and _is_close(total, logits + terms.sum(1) / 2, TOLERANCES["exact"])
    )


def attention_is_right(driver: Driver, attend: Function, head_size: int, cache_dtype: str) -> bool:
    """A prompt that fills more than a page of the KV cache, and then one token."""
    random, threads, tokens = np.random.default_rng(0), driver.threads(1), 134
    qkv = random.standard_normal((tokens, 4, head_size), np.float32)
    turns = np.exp(1j * random.uniform(0, 6, (tokens, 1, head_size // 2)))
    angles = np.concatenate([turns.real, turns.imag], -1).astype(np.float32)
    cache = empty_kv_cache(tokens, 1, head_size, cache_dtype)
    out, position = np.zeros((tokens, 2, head_size), np.float32), np.zeros(1, np.int64)
    task = Attention(addressof(threads), position=pointer(position), query_heads=2, key_heads=1)
    task.angles, task.cache, task.scale = pointer(angles), pointer(cache), head_size**-0.5
    for first, task.tokens in ((0, tokens - 1), (tokens - 1, 1)):
        position[0], task.qkv, task.out = first, pointer(qkv[first:]), pointer(out[first:])
        run(attend, task)
    low, high = np.split(qkv[:, :3], 2, -1)
    turned = (low + 1j * high) * turns
    scores = np.einsum("thd,sd->hts", turned[:, :2], turned[:, 2].conj()).real * task.scale
    weights = _softmax(np.where(np.tri(tokens, dtype=bool), scores, -np.inf))
    return _is_close(out, np.einsum("hts,sd->thd", weights, qkv[:, 3]), TOLERANCES[cache_dtype])


def _softmax(scores: NDArray[Any]) -> NDArray[Any]:
    powers = np.exp(scores)
    weights: NDArray[Any] = powers / powers.sum(-1, keepdims=True)
    return weights
