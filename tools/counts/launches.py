"""The launches of a decode step: what a layer adds to it, and all of a model's. No kernel runs."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from qpack.bench import random_model
from qpack.loaders.engine.engine import Engine
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.gpu import discovery
from testing import outlines
from testing.engines import open_engine
from testing.interpreted_device import InterpretedDevice
from .cards import recording

MODELS = {
    "Qwen3-30B-A3B": outlines.QWEN3_30B,
    "gpt-oss-20b": outlines.GPT_OSS_20B,
    "Gemma 4 26B-A4B": outlines.GEMMA4_26B,
    "Qwen3.6-35B-A3B": outlines.QWEN3_6_35B,
    "Qwen4-35B-A3B": outlines.QWEN4_35B,
    "Inkling-2-Mini": outlines.INKLING2_MINI,
}
CONTEXT = 8192


def write_small_llama(folder: Path, layers: int) -> Path:
    """Its second layer has a Q6_K V."""
    sizes = random_model.ModelSizes(layers, width=256, key_width=128, hidden=512, embedding_rows=64)
    path = folder / "llama.gguf"
    random_model.write_model(path, sizes, with_tokenizer=False)
    return path


def writer_of(model: str, **changes: object) -> Callable[[Path], Path]:
    """With the model's own layers and heads. Its widths, which change no launch, are shrunk."""
    return partial(outlines.write_outline, outline=outlines.shrunk(MODELS[model], **changes))


def _halves(tensors: Tensors, name: str) -> NDArray[np.float32]:
    """No kernel runs to read the small tensors. These are not 1, so that no scale is left out."""
    return np.full(tensors.weights[tensors.prefix + name].shape, 0.5, np.float32).ravel()


@contextmanager
def engine_on(device: InterpretedDevice, write: Callable[[Path], Path]) -> Iterator[Engine]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(discovery, "open_gpu", lambda index: device),
        mock.patch.object(Tensors, "values", _halves),
        open_engine(write(Path(folder)), CONTEXT, device="cuda") as engine,
    ):
        yield engine


def decode_a_token(engine: Engine, device: InterpretedDevice) -> list[str]:
    """The nodes of the graph that greedy decoding replays."""
    nodes: list[str] = []

    def capture(stream: int, queue_work: Callable[[], None]) -> Callable[[], None]:
        device.launch.reset_mock()
        device.gemm.reset_mock()
        with mock.patch.multiple(device, zero=mock.DEFAULT, copy=mock.DEFAULT) as others:
            queue_work()
        nodes.extend(call.args[1].name for call in device.launch.call_args_list)
        for name, function in {"gemm": device.gemm, **others}.items():
            nodes.extend([name] * function.call_count)
        return lambda: None

    with mock.patch.object(device, "capture", capture):
        list(engine.greedy_choices(engine.new_sequence(), 1, 2))
    return nodes


def of_a_step(
    write: Callable[[Path], Path], switched_off: frozenset[str] = frozenset()
) -> list[str]:
    with recording("RTX 4090") as device, engine_on(device, write) as engine:
        device.switched_off = switched_off
        return decode_a_token(engine, device)


def per_layer(switched_off: frozenset[str] = frozenset()) -> tuple[int, int]:
    """A Llama's: all launches, and qpack's matmuls among them."""
    one_layer = of_a_step(partial(write_small_llama, layers=1), switched_off)
    two_layers = of_a_step(partial(write_small_llama, layers=2), switched_off)
    return len(two_layers) - len(one_layer), _matmuls(two_layers) - _matmuls(one_layer)


def _matmuls(launches: list[str]) -> int:
    return len([name for name in launches if name.startswith("matmul_")])


def per_token(model: str, switched_off: frozenset[str] = frozenset(), **changes: object) -> int:
    return len(of_a_step(writer_of(model, **changes), switched_off))


def per_routed_layer(switched_off: frozenset[str] = frozenset()) -> int:
    one_layer = per_token("Qwen3-30B-A3B", switched_off, block_count=1)
    return per_token("Qwen3-30B-A3B", switched_off, block_count=2) - one_layer
