"""Run llama.cpp's llama-bench on the same GGUF, as a baseline."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from qpack.format_spec.base.errors import QpackError, os_errors
from qpack.format_spec.gguf.tensor_roles import is_only_looked_up, layer_of
from qpack.format_spec.store import Store


class _Test(msgspec.Struct):
    n_prompt: int
    n_depth: int
    avg_ts: float
    backends: str = ""


def placing_within(path: Path, gpu_memory: int | None) -> list[object]:
    """The options that keep llama.cpp's weights on the GPU within `gpu_memory`.

    It leaves embeddings on the CPU. Next to stay there are the first layers' experts, and then
    those whole layers.
    """
    with Store(path) as store:
        tensors = [
            t for t in store.tensors.values() if not is_only_looked_up(t.name, store.tensors)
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

    if (moe := next((n for n in range(layers + 1) if fits(n, 0)), None)) is not None:
        return ["-ngl", 999, *["--n-cpu-moe", moe] * (moe > 0)]
    # The output layer counts as one more.
    on_gpu = next((layers + 1 - n for n in range(layers + 1) if fits(layers, n)), 0)
    return ["-ngl", on_gpu, "--n-cpu-moe", layers]


def run_llama_bench(
    program: Path,
    gguf: Path,
    positions: Sequence[int],
    prompts: Sequence[int],
    tokens: int,
    placing: Sequence[object],
    runs: int = 3,
) -> tuple[dict[int, float], dict[int, float], str]:
    """Decode tokens a second by position, prefill tokens a second by length, and the backends.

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
    return (
        {t.n_depth: t.avg_ts for t in decoding},
        {t.n_prompt: t.avg_ts for t in prefill},
        backends,
    )


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
