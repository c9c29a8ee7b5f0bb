"""Gives each tensor its bytes in host memory: the artifact's own pages, or a packed copy."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from qpack.format_spec.artifact.container import tensor_entry_name
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import os_errors
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.workers import in_order
from qpack.format_spec.store import Store
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Home, Placement
from .mapped_file import MappedFile, prefer_huge_pages

MappedFiles = dict[InputFile, MappedFile]


def chunk_checks(store: Store, part: Part) -> Iterator[Callable[[], object]]:
    """A call for each chunk of the part, which raises if the chunk does not match its checksum."""
    return (partial(store.read_chunk, part.source, index) for index in part.chunks(store))


def hold_in_memory(
    store: Store, placements: Sequence[Placement], mapped: MappedFiles
) -> dict[str, Bytes]:
    """The bytes of the tensors whose home is not the file. Damage to any tensor raises."""
    held = _map(store, [one for one in placements if one.home is Home.MAPPED], mapped)
    held |= _allocate(store, [one for one in placements if one.home is Home.MEMORY])
    jobs: list[Callable[[], object]] = []
    for one in placements:
        if one.home is Home.MEMORY:
            jobs.append(partial(_fill, store, one, held[one.tensor.name]))
        else:
            jobs += chunk_checks(store, one.part)
    with store.loading():
        for _ in in_order(jobs):
            pass
    return held


def _map(store: Store, placements: Sequence[Placement], mapped: MappedFiles) -> dict[str, Bytes]:
    held = {}
    for one in placements:
        offset = store.chunk_offset(tensor_entry_name(one.part.source), one.tensor.chunks, 0)
        held[one.tensor.name] = mapped[store.file_of(one.tensor)].bytes[offset:][: one.nbytes]
    return held


def _allocate(store: Store, placements: Sequence[Placement]) -> dict[str, Bytes]:
    if not placements:
        return {}
    nbytes, offset, held = sum(one.aligned_bytes for one in placements), 0, {}
    with os_errors(f"allocate {nbytes:,} bytes for {store.path}"):
        pages = weight_memory(nbytes)
    for one in placements:
        held[one.tensor.name] = np.frombuffer(pages, np.uint8, one.nbytes, offset)
        offset += one.aligned_bytes
    return held


def weight_memory(nbytes: int) -> mmap.mmap:
    """Private memory for weights, in huge pages where the system gives them."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    prefer_huge_pages(pages)
    return pages


def _fill(store: Store, placement: Placement, memory: Bytes) -> None:
    part, tiling = placement.part, placement.tiling
    if placement.path == "packed":
        for index in part.chunks(store):
            store.read_chunk(part.source, index, memory[part.source.chunks.span(index).start :])
        return
    # A chunk may end in the middle of a tile's rows, which then wait for the next.
    waiting, done = np.empty(0, np.uint8), 0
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
