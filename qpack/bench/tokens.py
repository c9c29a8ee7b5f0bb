"""Whole tokens a second, in prompts and in decoding, beside llama.cpp's."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.core.placement import Cpu
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.gpu.runtime.device import Device
from . import engine_rates, random_model
from .files import as_gguf
from .llama_bench import LlamaCppRates, placing_within, run_llama_bench
from .results import TokenRate, WholeTokens

GPU_POSITIONS = (128, 4096, 32768)
GPU_PROMPTS = (128, 512, 2048)
# The usual length of the one prompt that is timed on the CPU. Decoding is timed after it.
CPU_PROMPT = 512
DECODED_TOKENS = 64
_NO_PEER = LlamaCppRates({}, {}, None)


@contextmanager
def model_to_run(model: Path | None) -> Iterator[Path]:
    """The model's own file, or a temporary one of Llama-3-8B's shapes."""
    if model is not None:
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
        path = Path(folder, "random.gguf")
        random_model.write_model(path, random_model.LLAMA_3_8B, with_tokenizer=False)
        yield path


def open_on_gpu(file: ModelFile, gpu: Device, gpu_memory: int | None) -> Runner:
    # An interpreted GPU's label is "cpu", since its arrays are in the host's memory.
    device = "cuda" if gpu.label == "cpu" else gpu.label
    return Runner(file, device, file.config.context, gpu_memory=gpu_memory)


def measure_on_gpu(
    path: Path,
    gpu: Device,
    bandwidth: float,
    gpu_memory: int | None,
    llama_bench: Path | None,
    announce: Callable[[str], None],
) -> WholeTokens:
    file = ModelFile(path)
    context = file.config.context
    vocabulary = file.config.vocabulary
    positions = [position for position in GPU_POSITIONS if position <= _longest_prompt(file)]
    if not positions:
        raise UsageError(f"a context of {context} is too short for {GPU_POSITIONS[0]} positions")
    lengths = [length for length in GPU_PROMPTS if length < context]
    decoding = {}
    shares = {}
    prompts = {}
    with closing(open_on_gpu(file, gpu, gpu_memory)) as runner:
        for position in positions:
            rate = engine_rates.measure(runner, vocabulary, position, DECODED_TOKENS).decode
            decoding[position] = rate
            nbytes = engine_rates.bytes_for_a_token(runner.engine, position)
            shares[position] = rate * nbytes / bandwidth
        for length in lengths:
            prompts[length] = engine_rates.measure(runner, vocabulary, length, 0).prefill
        host_bytes = runner.weights.report.host_bytes
        hit_rate = runner.weights._backend.hit_rate()
    peer = _NO_PEER
    peer_options = None
    if llama_bench:
        announce("Running llama-bench")
        placing = placing_within(path, gpu_memory)
        peer_options = " ".join(map(str, placing))
        with as_gguf(path) as gguf:
            peer = run_llama_bench(llama_bench, gguf, positions, lengths, DECODED_TOKENS, placing)
    return WholeTokens(
        decoding=_beside_peer(decoding, peer.decoding, shares),
        prompts=_beside_peer(prompts, peer.prompts, {}),
        llama_cpp_backends=peer.backends,
        host_bytes=host_bytes,
        hit_rate=hit_rate,
        llama_cpp_options=peer_options,
    )


def measure_on_cpu(
    path: Path,
    cpu: Cpu,
    bandwidth: float,
    prompt_tokens: int,
    llama_bench: Path | None,
    announce: Callable[[str], None],
) -> WholeTokens:
    file = ModelFile(path)
    length = min(prompt_tokens, _longest_prompt(file))
    if length < 1:
        raise UsageError(f"the model's context is too short for {DECODED_TOKENS} tokens")
    context = length + DECODED_TOKENS + 1
    runner = Runner(file, "cpu", context, threads=cpu.threads, activations=cpu.activations)
    with closing(runner):
        rates = engine_rates.measure(runner, file.config.vocabulary, length, DECODED_TOKENS)
        share = rates.decode * engine_rates.bytes_for_a_token(runner.engine, length) / bandwidth
    peer = _NO_PEER
    if llama_bench:
        announce("Running llama-bench")
        placing = ["-ngl", 0, "-t", cpu.threads]
        with as_gguf(path) as gguf:
            peer = run_llama_bench(
                llama_bench, gguf, [length], [length], DECODED_TOKENS, placing, rates.runs
            )
    return WholeTokens(
        decoding=_beside_peer({length: rates.decode}, peer.decoding, {length: share}),
        prompts=_beside_peer({length: rates.prefill}, peer.prompts, {}),
        llama_cpp_backends=peer.backends,
    )


def _longest_prompt(file: ModelFile) -> int:
    return file.config.context - DECODED_TOKENS - 2


def _beside_peer(
    own: Mapping[int, float], peer: Mapping[int, float], shares: Mapping[int, float]
) -> dict[int, TokenRate]:
    rates = {}
    for tokens, rate in own.items():
        peer_rate = peer.get(tokens)
        speedup = rate / peer_rate if peer_rate else None
        rates[tokens] = TokenRate(rate, shares.get(tokens), peer_rate, speedup)
    return rates
