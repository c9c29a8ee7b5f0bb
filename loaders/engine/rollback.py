"""`Rollback`: takes rejected drafts out of the recurrent states, without reading any weight."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.recent import Recent
from qpack.loaders.operators.backend import OperatorBackend
from qpack.loaders.operators.base import Floats, Program
from qpack.loaders.operators.batch import STATE_ITEM_BYTES, Batch
from qpack.loaders.operators.memory import Block, buffer_dtype
from .caches import CacheLayout, Sequence
from .mixers.recurrent import Recurrence
from .recorder import Recorder

# The most tokens of a step that has drafts.
MOST_DRAFT_STEP_TOKENS = 32
_KEPT_REPLAYS = 32


class _Saved(NamedTuple):
    """A sequence's states and length before the last step, and its first row in that step."""

    states: Block
    length: int
    row: int


class Rollback:
    """A step with drafts saves the states from before it, and the inputs of the recurrent layers.

    The same operators then go through the accepted tokens again, and so leave the same bits.
    """

    def __init__(
        self,
        recurrences: Iterable[Recurrence],
        layout: CacheLayout,
        backend: OperatorBackend,
        scratch: NDArray[np.uint8],
    ) -> None:
        self._recurrences = list(recurrences)
        self._layout = layout
        self._backend = backend
        self._scratch = scratch
        self._saved: WeakKeyDictionary[Sequence, _Saved] = WeakKeyDictionary()
        self._spare_states: list[Block] = []
        self._replays: Recent[tuple[Batch, Program]] = Recent(_KEPT_REPLAYS)

    @cached_property
    def inputs(self) -> Floats:
        """The buffer in which a step saves them, with a row for each token."""
        shape = [MOST_DRAFT_STEP_TOKENS, self._layout.recurrent_input_size]
        dtype = buffer_dtype(self._backend.dtype)
        return self._backend.memory.array(shape, dtype, "the drafts")

    def reserve(self, sequences: int) -> None:
        """Forget the last step, and allocate for one in which so many sequences have drafts."""
        while self._saved:
            _, saved = self._saved.popitem()
            self._spare_states.append(saved.states)
        if not (self._recurrences and sequences):
            return
        _ = self.inputs
        nbytes = self._layout.state_size * STATE_ITEM_BYTES
        while len(self._spare_states) < sequences:
            self._spare_states.append(self._backend.memory.block(nbytes, "the drafts"))

    def save(self, first_rows: dict[Sequence, int]) -> None:
        """Before each step, with the sequences that have drafts in it."""
        self.reserve(len(first_rows))
        for sequence, row in first_rows.items():
            states = self._spare_states.pop()
            states.copy_from(sequence.memory.states)
            self._saved[sequence] = _Saved(states, len(sequence.tokens), row)

    def trim(self, sequence: Sequence, length: int) -> int:
        """Like `Sequence.trim`, but it reaches any token of the last step if that had drafts."""
        saved = self._saved.get(sequence)
        if saved is None or not saved.length < length < len(sequence.tokens):
            return sequence.trim(length)
        del self._saved[sequence]
        accepted = sequence.tokens[saved.length : length]
        rows = range(saved.row, saved.row + len(accepted))
        batch, program = self._replays.get(rows, partial(self._record, rows))
        self._spare_states.append(sequence.swap_states(saved.states, saved.length))
        batch.fill([(sequence.memory, sequence.begin_step(len(accepted)))])
        try:
            program.run()
        finally:
            batch.runs = []
        sequence.end_step(accepted)
        return length

    def clear(self) -> None:
        self._saved.clear()
        self._spare_states = []
        self._replays.clear()

    def _record(self, rows: range) -> tuple[Batch, Program]:
        step = Recorder(self._scratch, self._backend.dtype)
        batch = Batch(len(rows))
        for recurrence in self._recurrences:
            with step.temporaries():
                recurrence.replay(step, batch, self.inputs[rows.start : rows.stop])
        return batch, self._backend.prepare(step.operators, len(rows), [batch.records])
