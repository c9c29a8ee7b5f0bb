"""The launch shapes that `qpack bench --tune` found best on a model of GPU."""

import msgspec

from qpack.format_spec.base.digests import digest
from qpack.format_spec.base.errors import os_errors, warn
from ..checks.known_answer import known_answers
from ..launch.shapes import LaunchShape, Problem
from ..runtime.cache_folder import cache_folder, replace_file
from ..runtime.device import Device


class Tuning:
    def __init__(self, device: Device) -> None:
        self.device = device
        card = digest(f"{device.name} {device.multiprocessors}".encode())[:16]
        self.path = cache_folder() / f"tuning-{card}.json"
        self._winners: dict[str, LaunchShape] = {}
        try:
            self._winners = msgspec.json.decode(self.path.read_bytes(), type=dict[str, LaunchShape])
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            warn(f"ignoring the tuning in {self.path} ({error}); `qpack bench --tune` rewrites it")

    def shape_for(self, problem: Problem) -> LaunchShape:
        stored = self._winners.get(_key(problem)) if self._winners else None
        # A file decides only between shapes that the kernel is known to take.
        is_valid = stored and stored in problem.candidates(self.device.arch)
        if (
            stored
            and is_valid
            and known_answers(self.device).trusts(problem.kernel(stored.cache_mode))
        ):
            return stored
        return problem.default_shape(self.device.multiprocessors)

    def record(self, problem: Problem, shape: LaunchShape) -> None:
        self._winners[_key(problem)] = shape

    def save(self) -> None:
        with os_errors(f"write {self.path}"):
            text = msgspec.json.format(msgspec.json.encode(self._winners, order="sorted"))
            replace_file(self.path, text)


def _key(problem: Problem) -> str:
    # A changed kernel makes its old winners stale.
    return f"{problem.key} {digest(problem.kernel().source.encode())[:16]}"
