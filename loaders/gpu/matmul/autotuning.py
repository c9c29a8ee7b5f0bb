"""The autotuning results of `qpack bench --tune`, stored for each GPU model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import msgspec

from qpack.format_spec.base.digests import digest
from qpack.format_spec.base.errors import os_errors, warn
from qpack.loaders.core.cache_folder import cache_folder, replace_file
from qpack.loaders.gpu.engines import EXACT_TOKENS, REGISTERS
from qpack.loaders.gpu.launch.shapes import LaunchShape, Problem
from qpack.loaders.gpu.runtime.device import Device

# Two for each of a multiprocessor's four tensor cores: one issues while the other waits. A pipeline
# whose shared memory leaves fewer gives way to the next.
_LEAST_RESIDENT_WARPS = 8
# With 16 tokens a pass or more, a few multiprocessors cannot do the arithmetic as fast as memory
# delivers, so a shape must give this share of them a thread block, if any can.
BUSY_SHARE = 0.85


class _Results(msgspec.Struct):
    """The stored results. A crossover is the largest batch at which qpack's kernel beats cuBLAS."""

    shapes: dict[str, LaunchShape] = {}
    crossovers: dict[str, int] = {}


class Tuning:
    def __init__(self, device: Device) -> None:
        self.device = device
        card = digest(f"{device.name} {device.multiprocessors}".encode())[:16]
        self.path = cache_folder() / f"tuning-{card}.json"
        self._results = _Results()
        try:
            self._results = msgspec.json.decode(self.path.read_bytes(), type=_Results)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            warn(f"ignoring the tuning in {self.path} ({error}); `qpack bench --tune` rewrites it")

    def shapes_for(
        self, problem: Problem, pipelines: Sequence[Sequence[str]]
    ) -> Iterator[LaunchShape]:
        """Launch shapes to try: any autotuned one, then the best estimate from each group."""
        stored = self._results.shapes.get(_key(problem)) if self._results.shapes else None
        # The file is not trusted: its shape is used only if the kernel is known to support it.
        if stored and stored in problem.candidates(list(chain(*pipelines)), self.device):
            yield stored
        for group in pipelines:
            shapes = [
                shape
                for shape in problem.candidates(group, self.device)
                if problem.resident_warps(shape, self.device) >= _LEAST_RESIDENT_WARPS
                or shape.pipeline == REGISTERS
            ]
            if problem.tokens >= EXACT_TOKENS:
                least = BUSY_SHARE * self.device.multiprocessors
                busy = [shape for shape in shapes if problem.all_thread_blocks(shape) >= least]
                shapes = busy or shapes
            if shapes:
                yield min(shapes, key=lambda shape: problem.cost(shape, self.device))

    def crossover(self, problem: Problem) -> int | None:
        known = self._results.crossovers
        engine = problem.engine
        stored = known.get(_crossover_key(problem)) if known else None
        return stored and min(max(stored, engine.passes[-1]), engine.largest_batch)

    def record(self, problem: Problem, shape: LaunchShape) -> None:
        self._results.shapes[_key(problem)] = shape

    def record_crossover(self, problem: Problem, batch: int) -> None:
        self._results.crossovers[_crossover_key(problem)] = batch

    def save(self) -> None:
        with os_errors(f"write {self.path}"):
            text = msgspec.json.format(msgspec.json.encode(self._results, order="sorted"))
            replace_file(self.path, text)


def _key(problem: Problem) -> str:
    # The key includes the source, so a changed kernel ignores its old autotuning results.
    return f"{problem.key} {digest(problem.kernel().source.encode())[:16]}"


def _crossover_key(problem: Problem) -> str:
    """A key that is shared by all the kernels that could multiply these matrices."""
    return _key(replace(problem, tokens=problem.engine.passes[-1], normed_tokens=0, gate=None))
