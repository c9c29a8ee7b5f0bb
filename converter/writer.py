"""Stream a GGUF through its transforms into an artifact."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np
import zstandard
from msgspec.structs import replace

from qpack.format_spec.artifact import container
from qpack.format_spec.artifact.manifest import REQUIRES_ZSTD, Chunks, Manifest, Tensor
from qpack.format_spec.artifact.scales import ScaleWatch
from qpack.format_spec.artifact.transforms import trace
from qpack.format_spec.artifact.validation import check_manifest_size
from qpack.format_spec.base import limits
from qpack.format_spec.base.digests import Bytes, canonical_json, digest, running_digest
from qpack.format_spec.base.workers import JOBS_AHEAD, Progress, Tally, in_order
from .origin import Origin
from .output import Output

# Higher levels gain nothing: quantized bytes have no repeats, only a skewed histogram.
_ZSTD_LEVEL = 1
# Compression shifts offsets, so any tensor may come to need a padding entry.
_PADDING_ENTRY_BYTES = 128


@dataclass(frozen=True)
class _Chunk:
    source: Bytes
    stored: memoryview
    digest: str


def reserve_header(draft: Manifest) -> int:
    """The offset at which the data will start, leaving room for the largest possible header.

    That size is known in advance: checksums have a fixed length, and chunks can only shrink.
    """
    limits.enforce("the number of chunks", draft.chunk_count, limits.MAX_CHUNKS)
    compress = REQUIRES_ZSTD in draft.requires
    blank = digest(b"")

    def fill(chunks: Chunks) -> Chunks:
        frames = tuple(len(chunks.span(index)) for index in range(chunks.count)) if compress else ()
        return replace(chunks, digests=(blank,) * chunks.count, frames=frames)

    largest = replace(
        draft,
        sources=tuple(replace(source, rest=fill(source.rest)) for source in draft.sources),
        tensors=tuple(
            replace(tensor, digest=blank, chunks=fill(tensor.chunks)) for tensor in draft.tensors
        ),
    )
    text = canonical_json(largest)
    check_manifest_size(text)
    # The header holds the manifest as an escaped string. Check its size before building it.
    _check_header_size(len(text) + text.count(b'"') + text.count(b"\\"))
    json = container.header_json(text, container.list_entries(largest))
    slack = _PADDING_ENTRY_BYTES * len(draft.tensors) if compress else 0
    data_start = container.data_start_for(len(json) + slack)
    _check_header_size(data_start)
    return data_start


def _check_header_size(nbytes: int) -> None:
    limits.enforce("the size of the artifact's header", nbytes, limits.MAX_ARTIFACT_HEADER_BYTES)


class Writer:
    def __init__(self, origin: Origin, draft: Manifest, progress: Progress | None) -> None:
        self._origin = origin
        self._draft = draft
        self._scales = ScaleWatch()
        self._compress = REQUIRES_ZSTD in draft.requires
        self._tally = Tally(sum(source.nbytes for source in draft.sources), progress)

    def write(self, output: Output, data_start: int) -> None:
        draft = self._draft
        output.position = data_start
        with closing(in_order(self._jobs())) as chunks:
            sources = tuple(
                replace(source, rest=self._drain(chunks, source.rest, output)[0])
                for source in draft.sources
            )
            tensors = tuple(self._write_tensor(chunks, tensor, output) for tensor in draft.tensors)
        self._scales.report()
        manifest = replace(draft, sources=sources, tensors=tensors)
        json = container.header_json(canonical_json(manifest), container.list_entries(manifest))
        output.write_at(0, container.frame_header(json, data_start))

    def _write_tensor(self, chunks: Iterator[_Chunk], tensor: Tensor, output: Output) -> Tensor:
        if not self._draft.weightless:
            output.append(bytes(-output.position % container.alignment_of(tensor, self._draft)))
        written, source_digest = self._drain(chunks, tensor.chunks, output)
        return replace(tensor, digest=source_digest, chunks=written)

    def _drain(self, chunks: Iterator[_Chunk], plan: Chunks, output: Output) -> tuple[Chunks, str]:
        digests = []
        frames = []
        whole = running_digest()
        for chunk in islice(chunks, plan.count):
            if not self._draft.weightless:
                output.append(chunk.stored)
            digests.append(chunk.digest)
            frames.append(len(chunk.stored))
            whole.update(chunk.source.data)
            self._tally.add(len(chunk.source))
        shrank = sum(frames) < plan.nbytes
        written = replace(plan, digests=tuple(digests), frames=tuple(frames) if shrank else ())
        return written, whole.hexdigest()

    def _jobs(self) -> Iterator[Callable[[], _Chunk]]:
        for file, source in enumerate(self._draft.sources):
            for index in range(source.rest.count):
                yield partial(self._rest_chunk, self._origin.rest(file, index))
        # Each job in flight reuses two buffers, since fresh ones would cost a fault on every page.
        largest = max((len(tensor.chunks.span(0)) for tensor in self._draft.tensors), default=0)
        buffers = cycle([np.empty((2, largest), np.uint8) for _ in range(JOBS_AHEAD)])
        for tensor in self._draft.tensors:
            for index in range(tensor.chunks.count):
                yield self._tensor_job(tensor, index, *next(buffers))

    def _rest_chunk(self, read: Callable[[], Bytes]) -> _Chunk:
        source = read()
        return _Chunk(source, *self._seal(source))

    def _tensor_job(
        self, tensor: Tensor, index: int, for_source: Bytes, for_tiles: Bytes
    ) -> Callable[[], _Chunk]:
        draft = self._draft
        span = tensor.chunks.span(index)
        tiling = None if draft.weightless else trace(tensor, tensor.transforms, draft.layouts)
        if tiling:
            tile_rows = tiling.tile_rows_in(span)
            rows = tiling.rows_in(tile_rows)
            span = range(rows.start * tensor.row_bytes, rows.stop * tensor.row_bytes)
        read = self._origin.blocks(tensor, span, for_source)

        def job() -> _Chunk:
            source = read()
            self._scales.look(tensor, span.start, source)
            plain = tiling.apply(source, tile_rows, for_tiles) if tiling else source
            return _Chunk(source, *self._seal(plain))

        return job

    def _seal(self, plain: Bytes) -> tuple[memoryview, str]:
        stored = plain.data
        if self._compress:
            frame = zstandard.ZstdCompressor(level=_ZSTD_LEVEL).compress(stored)
            stored = memoryview(frame) if len(frame) < len(stored) else stored
        return stored, digest(stored)
