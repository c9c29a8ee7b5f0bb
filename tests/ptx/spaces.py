"""Loads and stores in each state space. `threads` indexes the batch, and matches `addresses`."""

from collections.abc import Iterator

import numpy as np

from .errors import Fault
from .layout import WINDOW_BITS, WINDOWS
from .memory import ITEMS


def load(batch, pc: int, space: str, threads, addresses: np.ndarray, width: int) -> np.ndarray:
    if space == "generic":
        items = np.empty(addresses.size, ITEMS[width])
        for chosen, *access in _split_by_window(batch, threads, addresses):
            items[chosen] = load(batch, pc, *access, width)
        return items

    check_alignment(addresses, width)
    launch = batch.launch
    if space in ("global", "const"):
        if launch.traffic is not None and space == "global":
            launch.traffic.record_global_load(pc, width, addresses, batch.grid_index[threads])
        return launch.memory.load(addresses, width)
    if space == "shared":
        if launch.traffic is not None:
            launch.traffic.record_shared(pc, width, addresses, batch.grid_index[threads])
        return batch.shared.load(threads, addresses, width)

    launch.layouts[space].check_bounds(addresses, width)
    if space == "param":
        return launch.parameters.view(ITEMS[width]).take(addresses // width)
    return batch.local.view(ITEMS[width])[batch.index[threads], addresses // width]


def store(batch, pc: int, space: str, threads, addresses: np.ndarray, items: np.ndarray) -> None:
    if space == "generic":
        for chosen, *access in _split_by_window(batch, threads, addresses):
            store(batch, pc, *access, items[chosen])
        return

    launch, width = batch.launch, items.itemsize
    check_alignment(addresses, width)
    if space == "global":
        launch.memory.store(addresses, items)
    elif space == "shared":
        if launch.traffic is not None:
            launch.traffic.record_shared(pc, width, addresses, batch.grid_index[threads])
        batch.shared.store(threads, addresses, items)
    elif space == "local":
        launch.layouts[space].check_bounds(addresses, width)
        batch.local.view(items.dtype)[batch.index[threads], addresses // width] = items
    else:
        raise Fault(f"store to the read-only {space} space")


def check_alignment(addresses: np.ndarray, width: int) -> None:
    excess = addresses & (width - 1)
    if np.count_nonzero(excess):
        raise Fault(f"misaligned access of {width} bytes at {addresses[excess.argmax()]:#x}")


def _split_by_window(batch, threads, addresses: np.ndarray) -> Iterator[tuple]:
    # A wild address counts as global, where it is out of bounds.
    windows = addresses >> WINDOW_BITS
    windows[(windows < 0) | (windows >= len(WINDOWS))] = 0
    for space, start in WINDOWS.items():
        chosen = windows == start >> WINDOW_BITS
        if np.count_nonzero(chosen):
            yield chosen, space, batch.index[threads][chosen], addresses[chosen] - start
