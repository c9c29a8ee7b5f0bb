"""End-to-end tokens a second: against llama.cpp, and with each optimisation off in turn."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from qpack.converter.unpack import unpack
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.store import Store
from qpack.loaders.core.placement import Cpu
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.gpu.runtime.device import SWITCHES, Device
from . import engine_rates
from .llama_bench import placing_within, run_llama_bench
from .random_model import Shape, write_model
from .results import TokenRate, WholeTokens

POSITIONS, PROMPTS, TOKENS = (128, 4096, 32768), (128, 512, 2048), 64
# The usual length of the one prompt that is timed on the CPU. Decoding is timed after it.
CPU_PROMPT = 512


@contextmanager
def switched_off(gpu: Device, *names: str) -> Iterator[None]:
    earlier, gpu.switched_off = gpu.switched_off, gpu.switched_off | set(names)
    try:
        yield
    finally:
        gpu.switched_off = earlier


def measure_tokens(
    source: Path | Shape,
    gpu: Device,
    bandwidth: float,
    llama_bench: Path | None,
    each_off: bool,
    announce: Callable[[str], None],
    gpu_memory: int | None = None,
) -> WholeTokens:
    with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
        if isinstance(source, Shape):
            write_model(path := Path(folder, "random.gguf"), source, served=True)
        else:
            path = source
        file = ModelFile(path)
        room = file.config.context
        positions = [n for n in POSITIONS if n + TOKENS + 2 <= room]
        if not positions:
            raise UsageError(f"a context of {room} is too short for {POSITIONS[0]} positions")
        # The tests' interpreted GPU calls itself "cpu", since its arrays are in the host's memory.
        device = "cuda" if gpu.label == "cpu" else gpu.label
        with closing(Runner(file, device, room, gpu_memory=gpu_memory)) as runner:
            measure = partial(engine_rates.measure, runner, file.config.vocabulary)
            decoding = {n: measure(n, TOKENS)[1] for n in positions}
            prefill = {n: measure(n, 0)[0] for n in PROMPTS if n < room}
            shares = {
                n: engine_rates.bytes_for_a_token(runner.engine, n) / bandwidth for n in positions
            }
            host_bytes = runner.weights.report.host_bytes
            hit_rate = runner.weights._backend.hit_rate()
            without = {}
            for name in SWITCHES if each_off else ():
                announce(f"Timing whole tokens without {name}")
                with switched_off(gpu, name):
                    without[name] = measure(positions[0], TOKENS)[1]
        peer: Any = ({}, {}, None)
        flags = None
        if llama_bench:
            placing = placing_within(path, gpu_memory)
            flags = " ".join(map(str, placing))
            announce("Running llama-bench")
            gguf = _as_gguf(path, folder)
            peer = run_llama_bench(llama_bench, gguf, positions, [*prefill], TOKENS, placing)
    rates = (_rates(decoding, peer[0], shares), _rates(prefill, peer[1], {}))
    return WholeTokens(*rates, peer[2], without, host_bytes, hit_rate, flags)


def measure_tokens_on_cpu(
    path: Path,
    cpu: Cpu,
    bandwidth: float,
    prompt_tokens: int,
    llama_bench: Path | None,
    announce: Callable[[str], None],
) -> WholeTokens:
    file = ModelFile(path)
    length = min(prompt_tokens, file.config.context - TOKENS - 2)
    if length < 1:
        raise UsageError(f"the model's context is too short for {TOKENS} tokens")
    options: dict[str, Any] = {"threads": cpu.threads, "activations": cpu.activations}
    with closing(Runner(file, "cpu", length + TOKENS + 1, **options)) as runner:
        prompt_rate, decode_rate, runs = engine_rates.measure(
            runner, file.config.vocabulary, length, TOKENS
        )
        shares = {length: engine_rates.bytes_for_a_token(runner.engine, length) / bandwidth}
    prefill = {length: prompt_rate}
    decoding = {length: decode_rate}
    peer: Any = ({}, {}, None)
    if llama_bench:
        announce("Running llama-bench")
        with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
            gguf = _as_gguf(path, folder)
            peer = run_llama_bench(
                llama_bench, gguf, [length], [length], TOKENS, ["-ngl", 0, "-t", cpu.threads], runs
            )
    return WholeTokens(_rates(decoding, peer[0], shares), _rates(prefill, peer[1], {}), peer[2], {})


def _as_gguf(path: Path, folder: str) -> Path:
    with Store(path) as store:
        return unpack(path, Path(folder, "source"))[0] if store.is_artifact else path


def _rates(
    own: Mapping[int, float], peer: Mapping[int, float], shares: Mapping[int, float]
) -> dict[int, TokenRate]:
    return {
        n: TokenRate(
            rate, shares.get(n) and rate * shares[n], peer.get(n), peer.get(n) and rate / peer[n]
        )
        for n, rate in own.items()
    }
