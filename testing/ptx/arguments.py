"""Check a launch as strictly as CUDA does, and its arguments more strictly than CuPy."""

import math

import numpy as np

from .datatypes import is_float
from .errors import Fault
from .layout import Layout
from .syntax import Variable

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024


def check_shape(grid: tuple, block: tuple, max_threads: int | None) -> None:
    for name, shape, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if len(shape) != 3 or not all(
            isinstance(size, int | np.integer) and 1 <= size <= limit
            for size, limit in zip(shape, limits, strict=True)
        ):
            raise Fault(f"the {name} {shape} is not within (1, 1, 1) to {limits}")
    limit = min(max_threads or MAX_THREADS, MAX_THREADS)
    if math.prod(block) > limit:
        raise Fault(f"the block {block} has more than the kernel's limit of {limit} threads")


def pack_arguments(layout: Layout, arguments) -> np.ndarray:
    """The bytes of the param space."""
    if len(arguments) != len(layout.variables):
        raise Fault(f"expected {len(layout.variables)} arguments, got {len(arguments)}")
    packed = np.zeros(layout.nbytes, np.uint8)
    for parameter, argument in zip(layout.variables, arguments, strict=True):
        if problem := _mismatch(parameter, argument):
            raise Fault(f"the argument for {parameter.name} {problem}")
        start = layout.offsets[parameter.name]
        packed[start : start + parameter.nbytes] = np.frombuffer(argument.tobytes(), np.uint8)
    return packed


def _mismatch(parameter: Variable, argument) -> str | None:
    is_struct = isinstance(argument, np.ndarray | np.void) and argument.dtype.kind == "V"
    if not (isinstance(argument, np.generic) or (is_struct and argument.size == 1)):
        return f"must be a NumPy scalar or one struct, not {type(argument).__name__}"
    if argument.nbytes != parameter.nbytes:
        return f"must have {parameter.nbytes} bytes, not {argument.nbytes}"
    if parameter.is_array:
        kinds = "V"
    elif is_float(parameter.type):
        kinds = "f"
    else:
        kinds = "iubf" if parameter.type.startswith("b") else "iub"
    if argument.dtype.kind not in kinds:
        expected = "a struct" if parameter.is_array else parameter.type
        return f"must be {expected}, not {argument.dtype}"
    return None
