"""`Inputs`: what the host fills in before each run of a recorded step."""

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.operators.base import Floats, Ids
from qpack.loaders.operators.batch import CacheMemory
from qpack.loaders.operators.elementwise import KeepRows
from qpack.loaders.operators.table_rows import Table, TableRows
from .recorder import Recorder, Tokens


class Inputs:
    """What a step reads: `count` tokens, of which the hidden states of `wanted` are needed.

    Given `chosen`, it reads the ids from that buffer of the backend's, where a step has left them.
    """

    def __init__(self, count: int, wanted: int, chosen: Ids | None = None) -> None:
        self.host_ids = np.zeros(count, np.int64)
        self.ids = self.host_ids if chosen is None else chosen
        self.positions = np.zeros(count, np.int64)
        self.tokens = Tokens(count)
        self.wanted_rows = np.zeros(wanted, np.int64)
        self.wanted_tokens = self.tokens if wanted == count else Tokens(wanted)
        self.table_rows: list[TableRows] = []

    @property
    def arrays(self) -> list[NDArray[np.generic]]:
        """Those that the host fills before each step. Recording the step adds to them."""
        arrays = [self.host_ids, self.positions, self.wanted_rows, *self.tokens.arrays]
        arrays += [rows.blocks for rows in self.table_rows]
        return arrays if self.wanted_tokens is self.tokens else arrays + self.wanted_tokens.arrays

    def fill(
        self, ids: list[int], runs: list[tuple[CacheMemory, range]], wanted: list[int]
    ) -> None:
        """`runs` has each sequence's positions, and `wanted` how many of its last ones are."""
        wanted_runs = []
        wanted_rows: list[int] = []
        end = 0
        for (memory, positions), count in zip(runs, wanted, strict=True):
            wanted_runs.append((memory, positions[len(positions) - count :]))
            end += len(positions)
            wanted_rows += range(end - count, end)
        self.host_ids[:] = ids
        self.wanted_rows[:] = wanted_rows
        self.tokens.fill(runs)
        self.positions[:] = self.tokens.batch.positions
        if self.wanted_tokens is not self.tokens:
            self.wanted_tokens.fill(wanted_runs)

    def look_up(self, step: Recorder, table: Table) -> Floats:
        """Each token's rows of a table that stays in the file, side by side in a new buffer."""
        rows = TableRows(table, len(self.ids))
        self.table_rows.append(rows)
        out = step.buffer(len(self.ids), table.output_size)
        step.add(rows.decode_into(out))
        return out

    def forget_sequences(self) -> None:
        """A recorded step outlasts the sequences that it ran on, and must not keep their caches."""
        self.tokens.batch.runs = []
        self.wanted_tokens.batch.runs = []

    def keep_wanted(self, step: Recorder, x: Floats) -> Floats:
        """The wanted tokens' rows of `x`, which they overwrite."""
        if len(self.wanted_rows) < len(x):
            step.add(KeepRows(x.reshape(len(x), -1), self.wanted_rows))
        return x[: len(self.wanted_rows)]
