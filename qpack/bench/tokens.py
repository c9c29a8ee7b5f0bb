"""Time greedy decoding by a qpack model, against the same model dequantized to fp16."""

import statistics
import time
from itertools import takewhile
from typing import Any

import msgspec

from qpack.format_spec.base.errors import DeviceError, UsageError
from qpack.format_spec.base.input_file import StrPath
from qpack.loaders.core.extras import require_extra

# The speed does not depend on the tokens, and fixed ids need no tokenizer.
_PROMPT = range(8)
_RUNS = 3


class DecodingSpeed(msgspec.Struct, frozen=True):
    tokens_per_second: float
    weight_bytes: int


class GenerationResult(msgspec.Struct, frozen=True):
    """Both models' speeds. `matching_tokens` counts the tokens before their outputs differ."""

    file: str
    device: str
    paths: list[str]
    cuda_graph: bool
    tokens: int
    matching_tokens: int
    qpack: DecodingSpeed
    fp16: DecodingSpeed
    speedup: float


def measure_generation(
    path: StrPath, device: str, tokens: int, **load_options: Any
) -> GenerationResult:
    """The median of three runs of `tokens` steps each, after prefill and CUDA graph capture.

    Both models have fp16 activations, the same fused layers and the same decoder.
    """
    require_extra("hf", "measuring generation")
    import torch

    from qpack.loaders.hf.pretrained import build_model, read_config
    from qpack.loaders.models.header import Header
    from .dense_model import expand_in_place

    header = Header.read(path, load_options.get("source"))
    config = read_config(header)
    most = config.max_position_embeddings - len(_PROMPT) - 1
    if not 1 <= tokens <= most:
        raise UsageError(f"cannot time {tokens} tokens: {path} has room for 1 to {most}")
    model = build_model(header, config, device, torch.float16, **load_options)
    with model.qpack as weights:
        try:
            speed, text, cuda_graph = _decode(model, tokens)
            expand_in_place(model)
            fp16_speed, fp16_text, _ = _decode(model, tokens)
        except torch.OutOfMemoryError as error:
            raise DeviceError(f"{weights.device} has no room for {path} in fp16") from error
    agreeing = takewhile(bool, (a == b for a, b in zip(text, fp16_text, strict=True)))
    return GenerationResult(
        file=str(path),
        device=weights.device,
        paths=sorted({weight.path for weight in weights.values()}),
        cuda_graph=cuda_graph,
        tokens=tokens,
        matching_tokens=sum(agreeing),
        qpack=DecodingSpeed(speed, weights.report.nbytes),
        fp16=DecodingSpeed(fp16_speed, sum(parameter.nbytes for parameter in model.parameters())),
        speedup=speed / fp16_speed,
    )


def _decode(model: Any, tokens: int) -> tuple[float, list[int], bool]:
    """Tokens a second, the tokens, and whether they came from a CUDA graph."""
    from qpack.loaders.decoding.torch_steps.decoder import Decoder

    decoder = Decoder(model, len(_PROMPT) + 1 + tokens)
    seconds = []
    for _ in range(_RUNS):
        steps = decoder.generate(_PROMPT, 1 + tokens)
        next(steps)
        # Each token is read back, so the GPU is idle at both readings of the clock.
        started = time.perf_counter()
        text = list(steps)
        seconds.append(time.perf_counter() - started)
    return tokens / statistics.median(seconds), text, decoder.replays_graph
