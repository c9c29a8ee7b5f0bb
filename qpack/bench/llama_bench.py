"""Run llama.cpp's llama-bench on the same GGUF, as a baseline."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from qpack.format_spec.base.errors import QpackError, os_errors
from qpack.format_spec.gguf.tensor_roles import is_only_looked_up, layer_of
from qpack.format_spec.store import Store


class _Test(msgspec.Struct):
    n_prompt: int
    n_depth: int
    avg_ts: float
    backends: str = ""


class LlamaCppRates(NamedTuple):
    """Tokens a second: `decoding` by position, and `prompts` by length."""

    decoding: dict[int, float]
    prompts: dict[int, float]
    backends: str | None


def placing_within(path: Path, gpu_memory: int | None) -> list[object]:
    """The options that keep llama.cpp's weights on the GPU within `gpu_memory`.

    It leaves embeddings on the CPU. Next to stay there are the first layers' experts, and then
    those whole layers.
    """
    with Store(path) as store:
        tensors = [
            tensor
            for tensor in store.tensors.values()
            if not is_only_looked_up(tensor.name, store.tensors)
        ]
    layers = 1 + max((layer_of(tensor.name) or 0 for tensor in tensors), default=0)

    def fits(without_experts: int, without_layers: int) -> bool:
        kept = (
            tensor.nbytes
            for tensor in tensors
            if (layer := layer_of(tensor.name)) is None
            or layer >= (without_experts if "_exps." in tensor.name else without_layers)
        )
        return gpu_memory is None or sum(kept) <= gpu_memory

    if fits(0, 0):
        return ["-ngl", 999]
    for cpu_layers in range(1, layers + 1):
        if fits(cpu_layers, 0):
            return ["-ngl", 999, "--n-cpu-moe", cpu_layers]
    for cpu_layers in range(1, layers + 1):
        if fits(layers, cpu_layers):
            # The output layer counts as one more.
            return ["-ngl", layers + 1 - cpu_layers, "--n-cpu-moe", layers]
    return ["-ngl", 0, "--n-cpu-moe", layers]


def run_llama_bench(
    program: Path,
    gguf: Path,
    positions: Sequence[int],
    prompts: Sequence[int],
    tokens: int,
    placing: Sequence[object],
    runs: int = 3,
) -> LlamaCppRates:
    """Time decoding `tokens` at each of `positions`, and a prompt of each length in `prompts`.

    `placing` has its options for where to run. Flash attention can be the slower kind on a CPU, so
    given threads, each rate is the better of the runs with and without it.
    """

    def run(*options: object) -> list[_Test]:
        command = [program, "-m", gguf, *placing, "-r", runs, "-o", "json", *options]
        with os_errors(f"run {program}"):
            done = subprocess.run(
                [*map(str, command)], capture_output=True, stdin=subprocess.DEVNULL
            )
        try:
            if not done.returncode:
                tests = msgspec.json.decode(done.stdout, type=list[_Test])
                return sorted(tests, key=lambda test: test.avg_ts)
            cause = done.stderr.decode(errors="replace").strip()[-300:]
        except msgspec.DecodeError as error:
            cause = f"its output is not llama-bench's ({error})"
        raise QpackError(f"{program} failed: {cause}")

    flash = "0,1" if "-t" in placing else "1"
    decoding = run("-fa", flash, "-p", 0, "-n", tokens, "-d", _listed(positions))
    prefill = run("-fa", flash, "-n", 0, "-p", _listed(prompts))
    backends = ", ".join(sorted({test.backends for test in decoding}))
    # The tests are sorted by their rates, so the best of each comes last and stays.
    return LlamaCppRates(
        {test.n_depth: test.avg_ts for test in decoding},
        {test.n_prompt: test.avg_ts for test in prefill},
        backends,
    )


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
