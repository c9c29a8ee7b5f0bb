"""Where a kernel's variables lie."""

from dataclasses import replace

import numpy as np

from .datatypes import DTYPES
from .memory import WIDEST_ACCESS
from .syntax import Variable, parse_number

# A generic address is a window plus an offset. Host addresses all lie in the first window.
WINDOW_BITS = 60
WINDOWS = {
    space: index << WINDOW_BITS
    for index, space in enumerate(("global", "shared", "local", "param"))
}

# A gap after each variable catches overruns. This size leaves every byte in its bank.
_GAP = 128


class Layout:
    """The variables of one of the small state spaces: shared, local or param."""

    def __init__(self, space: str, variables: list[Variable], dynamic_bytes: int = 0):
        self.space = space
        own = [variable for variable in variables if variable.space == space]
        self.static_bytes = sum(variable.nbytes for variable in own)
        # Last, so that a launch's size for it moves nothing else.
        dynamic = [
            replace(variable, nbytes=dynamic_bytes) for variable in own if not variable.nbytes
        ]
        self.variables = [variable for variable in own if variable.nbytes] + dynamic
        self.offsets = {}
        end = 0
        for variable in self.variables:
            self.offsets[variable.name] = _round_up(end + _GAP, variable.alignment)
            end = self.offsets[variable.name] + variable.nbytes
        self.nbytes = _round_up(end + 1, _GAP)

        # For each byte, how many are left in its variable: none at either end, nor in a gap.
        self.room = np.zeros(self.nbytes, np.int32)
        for variable in self.variables:
            start = self.offsets[variable.name]
            self.room[start : start + variable.nbytes] = np.arange(variable.nbytes, 0, -1)


def allocate_module_variable(variable: Variable) -> np.ndarray:
    """Host storage for a .global or .const variable, with its initial value."""
    alignment = max(variable.alignment, WIDEST_ACCESS)
    padded = np.zeros(variable.nbytes + alignment, np.uint8)
    storage = padded[-padded.ctypes.data % alignment :][: variable.nbytes]
    if variable.initial:
        dtype = DTYPES[variable.type]
        values = [parse_number(text.strip()) for text in variable.initial.split(",")]
        if dtype != np.float64:
            values = [value % (1 << 8 * dtype.itemsize) for value in values]
            dtype = np.dtype(f"u{dtype.itemsize}")
        storage.view(dtype)[: len(values)] = values
    return storage


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
