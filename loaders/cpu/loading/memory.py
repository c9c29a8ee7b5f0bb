"""Gives each tensor its bytes in host memory: the file's own pages, or a packed copy."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import os_errors
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.workers import JOBS_AHEAD, Progress, Tally, in_order, on_threads
from qpack.format_spec.store import Store
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Home, Placement
from qpack.loaders.cpu.threads import usable_cpus
from qpack.system.memory import weight_memory
from .mapped_file import MappedFile
from .scale_search import compiled_scale_search

# More threads than this only wait for memory, and for the GIL.
_MOST_LOADING_THREADS = 32
_HUGE_PAGE = 2 * MIB


def chunk_checks(store: Store, part: Part) -> Iterator[Callable[[], object]]:
    """A call for each chunk of the part, which raises if the chunk does not match its checksum."""
    return (partial(store.read_chunk, part.source, index) for index in part.chunks(store))


def hold_in_memory(
    store: Store,
    placements: Sequence[Placement],
    files: Mapping[InputFile, MappedFile],
    progress: Progress | None,
) -> dict[str, Bytes]:
    """The bytes of the tensors whose home is not the file. Damage to any tensor raises."""
    mapped = [placement for placement in placements if placement.home is Home.MAPPED]
    others = [placement for placement in placements if placement.home is not Home.MAPPED]
    held = _allocate(store, [placement for placement in others if placement.home is Home.MEMORY])
    checks = []
    for placement in mapped:
        tensor = placement.part.source
        pages = files[store.file_of(tensor)].bytes[store.offset_of(tensor) :][: placement.nbytes]
        held[placement.tensor.name] = pages
        indices = range(tensor.chunks.count)
        checks += [partial(_check_in_place, store, placement, index, pages) for index in indices]
    reads = [partial(_read, store, placement, held) for placement in others]

    sizes = [placement.nbytes for placement in mapped]
    sizes += [placement.tensor.nbytes for placement in others]
    tally = Tally(sum(sizes), progress)
    # Checks need no buffers, so all cores can take part.
    threads = min(usable_cpus(), _MOST_LOADING_THREADS)
    # With no weight in memory there may be no compiler.
    with store.loading(compiled_scale_search() if held else None):
        for jobs in (on_threads(checks, threads), in_order(reads)):
            with closing(jobs):
                for nbytes in jobs:
                    tally.add(nbytes)
    return held


def _check_in_place(store: Store, placement: Placement, index: int, pages: Bytes) -> int:
    """Hashing a chunk where it is mapped also faults its pages in, ahead of the first token."""
    span = placement.part.source.chunks.span(index)
    store.check_chunk(placement.part.source, index, pages[span.start : span.stop])
    return len(span)


def _read(store: Store, placement: Placement, held: Mapping[str, Bytes]) -> int:
    """Copy a tensor into its memory, or only check one that stays in the file."""
    if placement.home is Home.MEMORY:
        _fill(store, placement, held[placement.tensor.name])
    else:
        for check in chunk_checks(store, placement.part):
            check()
    return placement.tensor.nbytes


def _allocate(store: Store, placements: Sequence[Placement]) -> dict[str, Bytes]:
    if not placements:
        return {}
    nbytes = sum(placement.aligned_bytes for placement in placements)
    with os_errors(f"allocate {nbytes:,} bytes for {store.path}"):
        pages = weight_memory(nbytes)
    held = {}
    offset = 0
    for placement in placements:
        held[placement.tensor.name] = np.frombuffer(pages, np.uint8, placement.nbytes, offset)
        offset += placement.aligned_bytes
    _touch_on_all_cores(np.frombuffer(pages, np.uint8))
    return held


def _touch_on_all_cores(memory: Bytes) -> None:
    """A page lies in the memory of the socket that touches it first.

    The few threads that fill the weights might all run on one socket. If all cores take turns,
    every matrix is spread over the sockets, and so has the bandwidth of them all.
    """
    threads = min(usable_cpus(), _MOST_LOADING_THREADS)
    if threads <= JOBS_AHEAD:
        return
    starts = range(0, len(memory), _HUGE_PAGE)
    first_bytes = (memory[start : start + _HUGE_PAGE : mmap.PAGESIZE] for start in starts)
    for _ in on_threads((partial(piece.fill, 0) for piece in first_bytes), threads):
        pass


def _fill(store: Store, placement: Placement, memory: Bytes) -> None:
    part = placement.part
    tiling = placement.tiling
    if placement.path == "packed":
        for index in part.chunks(store):
            store.read_chunk(part.source, index, memory[part.source.chunks.span(index).start :])
        return
    # A chunk may end in the middle of a tile's rows, which then wait for the next.
    waiting = np.empty(0, np.uint8)
    done = 0
    for group in part.groups(store, part.all_rows):
        blocks = part.read(store, group).ravel()
        if tiling is None:
            memory[group.start * part.tensor.row_bytes :][: len(blocks)] = blocks
            continue
        waiting = np.concatenate([waiting, blocks]) if len(waiting) else blocks
        if ready := range(done, tiling.tile_rows_of(range(group.stop, group.stop + 1)).start):
            taken, waiting = np.split(waiting, [len(tiling.rows_in(ready)) * tiling.row_bytes])
            tiling.apply(taken, ready, memory[done * tiling.tile_row_bytes :])
            done = ready.stop
