"""A GPU's end-to-end tokens a second, from the decoder that `qpack generate` runs."""

import copy
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.hf.pretrained import build_model, read_config
from qpack.loaders.models.header import Header
from qpack.loaders.torch.experts import RoutedLinear
from qpack.loaders.torch.modules import Embedding, Quantized
from . import random_model

_RUNS = 3
# The layers of the random model come in two mixes of types.
_DISTINCT_LAYERS = 2


@contextmanager
def opened(
    path: Path, gpu: Device, layers: int | None = None, gpu_memory: int | None = None
) -> Iterator[Any]:
    """Load the model on a GPU. With `layers`, clone its layers until there are that many."""
    header = Header.read(path, None)
    model = build_model(
        header,
        read_config(header),
        "cuda" if gpu.label == "cpu" else gpu.label,
        "float16",
        gpu_memory=gpu_memory,
    )
    with model.qpack:
        held = model.base_model.layers if layers else []
        for layer in list(islice(cycle(held), max((layers or 0) - len(held), 0))):
            held.append(twin := copy.deepcopy(layer))
            for linear in (module for module in twin.modules() if isinstance(module, Quantized)):
                for name in linear._names:
                    setattr(linear, name, getattr(linear, name).clone())
        yield model


def write_seed_model(folder: Path, shape: random_model.Shape, whole: bool) -> Path:
    layers = shape.layers if whole else min(shape.layers, _DISTINCT_LAYERS)
    random_model.write_model(
        path := folder / "random.gguf", replace(shape, layers=layers), served=True
    )
    return path


def bytes_for_a_token(model: Any, position: int) -> int:
    """The bytes that decoding one token reads: the weight matrices it uses, and the KV cache."""
    quantized = (module for module in model.modules() if isinstance(module, Quantized))
    linears = [module for module in quantized if not isinstance(module, Embedding)]
    config, layers = model.config, sum(name.endswith("attn") for name, _ in model.named_modules())
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    cache = 2 * layers * heads * head_size * position * torch.float16.itemsize
    return int(sum(one.qpack.nbytes * _share_used(one, config) for one in linears) + cache)


def _share_used(linear: Quantized, config: Any) -> float:
    is_moe = isinstance(linear, RoutedLinear)
    return float(config.num_experts_per_tok / linear.qpack.shape[0]) if is_moe else 1.0


def decode_rate(model: Any, position: int, tokens: int) -> float:
    """Decode tokens a second after a prompt of `position` tokens, with the model's full context."""
    decoder, seconds = Decoder(model, model.config.max_position_embeddings), []
    for _ in range(_RUNS):
        # The host is a step ahead, so the first token after the prompt may be ready already.
        steps = decoder.generate(_prompt(model, position), tokens + 2)
        list(islice(steps, 2))
        started = time.perf_counter()
        count = len(list(steps))
        seconds.append(time.perf_counter() - started)
    return count / statistics.median(seconds)


def prompt_rate(model: Any, length: int) -> float:
    decoder, seconds = Decoder(model, length + 1), []
    # The first run compiles.
    for _ in range(1 + _RUNS):
        steps = decoder.generate(_prompt(model, length), 1)
        started = time.perf_counter()
        next(steps)
        seconds.append(time.perf_counter() - started)
    return length / statistics.median(seconds[1:])


def _prompt(model: Any, length: int) -> Sequence[int]:
    return [index % model.config.vocab_size for index in range(length)]
