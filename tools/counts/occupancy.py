"""How the matmuls of Llama-3-8B and Qwen3-30B-A3B, in Q4_K_M, fill each card."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from qpack.format_spec.base.sizes import ceil_div
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu.catalog import MatmulKernel
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.quantized import MatmulLaunch
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.matmul.autotuning import Tuning
from qpack.loaders.gpu.matmul.choice import MatmulRequest, choose
from qpack.loaders.gpu.matmul.routed_launcher import RoutedLauncher
from qpack.loaders.gpu.runtime.device import Array2D
from testing.interpreted_device import InterpretedDevice
from .cards import recording

BATCHES = (1, 8, 16, 32, 64, 256)
EXPERTS = 128
CHOSEN = 8


def _fused(cols: int, *rows_and_types: tuple[int, str], experts: int = 1) -> list[Matrix]:
    layouts = ((rows, LAYOUTS[f"{kind}/mma16"]) for rows, kind in rows_and_types)
    return [Matrix.at(0, layout, rows, cols, 0, experts) for rows, layout in layouts]


def _dense() -> Iterator[tuple[list[Matrix], str | None]]:
    """Each matmul's matrices, with its gate."""
    for width, key_width, vocabulary in ((4096, 1024, 128_256), (2048, 512, 151_936)):
        for kind in ("q4_k", "q6_k"):
            yield _fused(width, (4096, "q4_k"), (key_width, "q4_k"), (key_width, kind)), None
        yield _fused(4096, (width, "q4_k")), None
        yield _fused(width, (vocabulary, "q6_k")), None
    yield _fused(4096, (14336, "q4_k"), (14336, "q4_k")), "silu"
    yield from ((_fused(14336, (4096, kind)), None) for kind in ("q4_k", "q6_k"))


def _routed_launches(device: InterpretedDevice, tokens: int) -> Iterator[MatmulLaunch]:
    gate_up = _fused(2048, (768, "q4_k"), (768, "q4_k"), experts=EXPERTS)
    downs = [_fused(768, (2048, kind), experts=EXPERTS) for kind in ("q4_k", "q6_k")]
    routes = Routes(Array2D.dense(0, "int64", tokens, CHOSEN), range(EXPERTS), EXPERTS)
    for matrices, gate in [(gate_up, "silu"), *((down, None) for down in downs)]:
        steps = RoutedLauncher(matrices, device.arch, Tuning(device))._steps(
            routes, "float16", gate
        )
        for step in steps:
            assert isinstance(step.launch, MatmulLaunch)
            yield step.launch


def resident_warps(card: str) -> int:
    """The fewest on a multiprocessor, over every matmul and batch."""
    with recording(card) as device:
        launches = [
            launch
            for tokens in (*BATCHES, 512, 2048)
            for launch in _routed_launches(device, tokens)
        ]
        for (matrices, gate), batch, normed in product(_dense(), BATCHES, (False, True)):
            request = MatmulRequest("float16", batch, normed=normed, gate=gate)
            launches += choose(matrices, request, device.arch, Tuning(device)).launches
        return int(min(launch.problem.resident_warps(launch.shape, device) for launch in launches))


def busy_multiprocessors(card: str) -> float:
    """The least share of them that get a thread block, over each dense matmul at batch 16 to 64."""
    with recording(card) as device:
        blocks = [
            launch.problem.all_thread_blocks(launch.shape) * ceil_div(batch, launch.tokens)
            for (matrices, gate), batch in product(_dense(), (16, 17, 32, 33, 64))
            for launch in choose(
                matrices, MatmulRequest("float16", batch, gate=gate), device.arch, Tuning(device)
            ).launches
        ]
        return float(min(min(blocks) / device.multiprocessors, 1))


def routed_kernels(card: str) -> list[MatmulKernel]:
    """Those that the experts get for one token, and for a prompt."""
    with recording(card) as device:
        launches = (launch for tokens in (1, 512) for launch in _routed_launches(device, tokens))
        return list(
            dict.fromkeys(launch.problem.kernel(launch.shape.pipeline) for launch in launches)
        )


def useful_columns(card: str, tokens: int = 64) -> float:
    """The share of the experts' `mma` columns that hold a token, if tokens choose at random."""
    ids = np.random.default_rng(0).random((tokens, EXPERTS)).argsort()[:, :CHOSEN]
    with recording(card) as device:
        widest = max(launch.tokens for launch in _routed_launches(device, tokens))
    return float(ids.size / (np.ceil(np.bincount(ids.ravel()) / widest).sum() * widest))
