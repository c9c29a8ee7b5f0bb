"""RoPE's frequencies, and the angles of a step's positions."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.recent import Recent
from qpack.loaders.models.model_config import RopeConfig, Yarn
from qpack.loaders.operators.base import Floats, Ids

# Decoding computes the angles of this many positions at once, since each NumPy call is slow after a
# step has emptied the CPU's caches.
_POSITIONS_AT_ONCE = 32


class Rope:
    """As in llama.cpp, LongRoPE picks its factors by the `context`, so a KV cache has one kind."""

    def __init__(self, config: RopeConfig, context: int) -> None:
        self.config = config
        self.context = context
        pairs = np.arange(config.dimensions // 2)
        frequencies = config.base ** (-2 * pairs / config.dimensions)
        is_long = config.long_divisors and context > config.original_context
        divisors = config.long_divisors if is_long else config.divisors
        if divisors:
            frequencies /= divisors
        interpolated = 1.0 if config.yarn is None else _yarn_ramp(config, config.yarn)
        self.frequencies = frequencies * (interpolated / config.factor + 1 - interpolated)
        self._tables: Recent[Floats] = Recent(2)

    def write_angles(self, positions: Ids, out: Floats) -> None:
        """Each position's cosines, and then its sines."""
        if len(positions) == 1:
            number, row = divmod(positions.item(), _POSITIONS_AT_ONCE)
            out[0] = self._tables.get(number, partial(self._table, number))[row]
        else:
            self._compute_angles(positions, out)

    def _table(self, number: int) -> Floats:
        table = np.empty((_POSITIONS_AT_ONCE, self.config.dimensions), np.float32)
        self._compute_angles(number * _POSITIONS_AT_ONCE + np.arange(_POSITIONS_AT_ONCE), table)
        return table

    def _compute_angles(self, positions: Ids, out: Floats) -> None:
        angles = positions[:, None] * self.frequencies
        pairs = len(self.frequencies)
        out[:, :pairs] = np.cos(angles) * self.config.magnitude
        out[:, pairs:] = np.sin(angles) * self.config.magnitude


def _yarn_ramp(config: RopeConfig, yarn: Yarn) -> NDArray[np.float64]:
    """For each pair, from 0 if it keeps its frequency to 1 if it is wholly interpolated."""

    def pair_that_turns(times: float) -> float:
        wavelength = config.original_context / times
        return config.dimensions / 2 * math.log(wavelength / math.tau, config.base)

    first = pair_that_turns(yarn.beta_fast)
    last = pair_that_turns(yarn.beta_slow)
    if yarn.truncates:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, config.dimensions - 1)
    return np.clip((np.arange(config.dimensions // 2) - first) / max(last - first, 0.001), 0, 1)
