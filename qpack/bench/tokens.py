"""Time greedy decoding by a qpack model, against the same model dequantized to fp16."""

import copy
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import gguf
import numpy as np

from qpack.format_spec.base.errors import UsageError, os_errors
from qpack.format_spec.base.paths import StrPath
from qpack.loaders.core.weight import Weight
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.engine.tensors import host_values
from . import engine_rates
from .results import DecodingSpeed, GenerationResult

# The speed does not depend on the tokens, and fixed ids need no tokenizer.
_PROMPT = list(range(8))


def measure_generation(path: StrPath, device: str, tokens: int) -> GenerationResult:
    """Both models run in the engine, with the same activations."""
    file = ModelFile(path)
    most = file.config.context - len(_PROMPT) - 1
    if not 1 <= tokens <= most:
        raise UsageError(f"cannot time {tokens} tokens: {path} has room for 1 to {most}")
    context = len(_PROMPT) + 1 + tokens
    with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
        with closing(Runner(file, device, context)) as runner:
            speed, text = _decode(runner, tokens)
            expanded = _expanded(file, runner.engine.tensors.weights, Path(folder, "fp16.gguf"))
        with closing(Runner(expanded, device, context)) as fp16_runner:
            fp16_speed, fp16_text = _decode(fp16_runner, tokens)
    agreeing = takewhile(bool, (a == b for a, b in zip(text, fp16_text, strict=True)))
    return GenerationResult(
        file=str(path),
        device=runner.weights.device,
        paths=sorted({weight.path for weight in runner.weights.values()}),
        cuda_graph=runner.replays_graph,
        tokens=tokens,
        matching_tokens=sum(agreeing),
        qpack=speed,
        fp16=fp16_speed,
        speedup=speed.tokens_per_second / fp16_speed.tokens_per_second,
    )


def _decode(runner: Runner, tokens: int) -> tuple[DecodingSpeed, list[int]]:
    """The speed, and the tokens after the one that the prompt gives."""
    _, rate, _ = engine_rates.measure(runner, runner.engine.config.vocabulary, len(_PROMPT), tokens)
    _, *text = runner.generate(Request(_PROMPT, 1 + tokens))
    return DecodingSpeed(rate, runner.weights.report.nbytes), text


def _expanded(file: ModelFile, weights: dict[str, Weight], path: Path) -> ModelFile:
    """The same model, with its tensors in a file of their own. Only F32 ones do not become F16."""
    dtypes = {
        name: np.dtype(np.float32 if weight.type == "F32" else np.float16)
        for name, weight in weights.items()
    }
    writer = gguf.GGUFWriter(path, file.config.architecture)
    for name, weight in weights.items():
        nbytes = int(np.prod(weight.shape)) * dtypes[name].itemsize
        writer.add_tensor_info(name, weight.shape, dtypes[name], nbytes)
    with os_errors(f"write {path} (TMPDIR moves it)"), closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in weights.items():
            writer.write_tensor_data(host_values(weight).astype(dtypes[name]))
    expanded = copy.copy(file)
    expanded.header = replace(file.header, path=str(path), stored_names={})
    expanded.source = None
    return expanded
