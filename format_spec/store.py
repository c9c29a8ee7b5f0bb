"""One way to read a model: a GGUF, an artifact, or a weightless artifact with its source."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
import zstandard

from .artifact.checksums import LoadTimeChecksums, ManifestChecksums
from .artifact.container import Container, read_container, rest_entry_name, tensor_entry_name
from .artifact.later_types import as_known_now
from .artifact.manifest import Chunks, Manifest, Tensor
from .artifact.scales import ALLOW_NONFINITE, ScaleSearch, ScaleWatch
from .artifact.transforms import Tiling, trace
from .base.digests import Bytes
from .base.errors import DamageError, FormatError, UsageError
from .base.file_kinds import is_artifact
from .base.input_file import InputFile
from .base.paths import StrPath, as_path
from .base.sizes import ceil_div
from .gguf.shards import open_gguf
from .gguf.source_search import open_sources

# Later shards are opened for each read, since a process may have as few as 256 descriptors.
_FILES_KEPT_OPEN = 32


class Store:
    """Reads a model's chunks and verifies their checksums. Safe to use from several threads.

    A plain GGUF looks like a weightless artifact with no transforms and no checksums. `tensors`
    are the manifest's, but with any type that this release knows and the artifact's writer did not.
    """

    def __init__(
        self, path: StrPath, source: StrPath | None = None, allow_nonfinite: bool = False
    ) -> None:
        self.path = as_path(path, "the model")
        self.given_source = None if source is None else as_path(source, "source")
        self._container: Container | None = None
        self._opened: list[InputFile] = []
        self._scales: ScaleWatch | None = None
        self._allows_nonfinite = allow_nonfinite or os.environ.get(ALLOW_NONFINITE) == "1"
        self._recorded = LoadTimeChecksums()
        self._check = self._recorded.check
        with ExitStack() as unless_opened:
            unless_opened.callback(self.close)
            self._file = self._open(self.path)
            if is_artifact(self._file):
                self._container = read_container(self._file)
                self.manifest: Manifest = self._container.manifest
                self._sources: list[InputFile] = []
                self._check = ManifestChecksums(self.path, self.manifest.weightless).check
            else:
                self.manifest, self._sources = open_gguf(self._file, self._open)
            unless_opened.pop_all()
        self._stated = {tensor.name: tensor for tensor in self.manifest.tensors}
        self.tensors = {name: as_known_now(tensor) for name, tensor in self._stated.items()}

    def _open(self, path: Path) -> InputFile:
        self._opened.append(InputFile(path, stays_open=len(self._opened) < _FILES_KEPT_OPEN))
        return self._opened[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for file in self._opened:
            file.close()

    @contextmanager
    def loading(self, search: ScaleSearch | None = None) -> Iterator[None]:
        """Refuse infinite or NaN scales in the chunks read in this block, or if allowed, warn.

        For a plain GGUF, also record those chunks' checksums, which every later read must match.
        """
        self._scales = scales = ScaleWatch(search)
        self._recorded.is_recording = True
        try:
            yield
        finally:
            self._scales = None
            self._recorded.is_recording = False
        self._judge(scales)

    def check_scales(self, tensor: Tensor, start: int, blocks: Bytes) -> None:
        """As `loading` would, for blocks that are read later, from byte `start` of the tensor."""
        scales = ScaleWatch()
        scales.look(tensor, start, blocks)
        self._judge(scales)

    def _judge(self, scales: ScaleWatch) -> None:
        if self._allows_nonfinite:
            scales.report()
        else:
            scales.refuse()

    @property
    def is_artifact(self) -> bool:
        return self._container is not None

    @property
    def kind(self) -> str:
        return self.manifest.storage if self.is_artifact else "gguf"

    @property
    def files(self) -> list[InputFile]:
        """The file that was named, followed by the GGUF files that have been opened for it."""
        return [self._file, *self._sources]

    @property
    def nbytes(self) -> int:
        return self._file.size if self.is_artifact else sum(file.size for file in self._sources)

    def require_artifact(self) -> None:
        if not self.is_artifact:
            raise UsageError(f"{self.path} is a GGUF, not an artifact; `qpack convert` makes one")

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UsageError(f"{self.path} has no tensor {name!r}")
        return self.tensors[name]

    def as_stated(self, tensor: Tensor) -> Tensor:
        """The tensor as the manifest has it, with the chunks that are in the file."""
        return self._stated[tensor.name]

    def _is_known_only_now(self, tensor: Tensor) -> bool:
        return tensor.type.block_bytes > 0 and not self.as_stated(tensor).type.block_bytes

    def file_of(self, tensor: Tensor) -> InputFile:
        """The file that holds the tensor's bytes."""
        return self._sources[tensor.file] if self.manifest.weightless else self._file

    def open_sources(self) -> None:
        """Find a weightless artifact's GGUF. Call this before reading any chunk."""
        if self.manifest.weightless and not self._sources:
            self._sources = self.find_sources()

    def find_sources(self) -> list[InputFile]:
        return open_sources(self.path, self.manifest, self.given_source, self._open)

    def stored_tiling(self, tensor: Tensor) -> Tiling | None:
        """The tiles that the tensor's chunks hold, or None if they hold source bytes."""
        if self.manifest.weightless:
            return None
        return trace(tensor, tensor.transforms, self.manifest.layouts)

    def source_span(self, tensor: Tensor, index: int) -> range:
        """The byte range of the GGUF tensor that a chunk covers."""
        span = tensor.chunks.span(index)
        tiling = self.stored_tiling(tensor)
        if tiling is None:
            return span
        rows = tiling.rows_in(tiling.tile_rows_in(span))
        return range(rows.start * tensor.row_bytes, rows.stop * tensor.row_bytes)

    def chunks_covering(self, tensor: Tensor, span: range) -> range:
        """The chunks that hold some of these bytes of the source tensor."""
        if not span:
            return range(0)
        if tiling := self.stored_tiling(tensor):
            rows = range(span.start // tensor.row_bytes, ceil_div(span.stop, tensor.row_bytes))
            tile_rows = tiling.tile_rows_of(rows)
            size = tiling.tile_row_bytes
            span = range(tile_rows.start * size, tile_rows.stop * size)
        step = tensor.chunks.chunk_bytes
        return range(span.start // step, ceil_div(span.stop, step))

    def read_chunk(self, tensor: Tensor, index: int, buffer: Bytes | None = None) -> Bytes:
        """A chunk in its stored layout: checked, decompressed, and in `buffer` if one is given."""
        span = tensor.chunks.span(index)
        out = np.empty(len(span), np.uint8) if buffer is None else buffer[: len(span)]
        if self._is_known_only_now(tensor):
            out[:] = self.read_source(self.as_stated(tensor), span)
            self._look_at_scales(tensor, span, out)
        elif not tensor.chunks.frames:
            self.file_of(tensor).read_into(out.data, self.offset_of(tensor) + span.start)
            self.check_chunk(tensor, index, out)
        else:
            what = f"tensor {tensor.name!r}"
            self._read_stored(tensor_entry_name(tensor), what, tensor.chunks, index, out)
            self._look_at_scales(tensor, span, out)
        return out

    def offset_of(self, tensor: Tensor) -> int:
        """Where the tensor's chunks start in `file_of` it."""
        if self.manifest.weightless:
            return tensor.offset
        return self.chunk_offset(tensor_entry_name(tensor), tensor.chunks, 0)

    def check_chunk(self, tensor: Tensor, index: int, chunk: Bytes) -> None:
        """Check an uncompressed chunk that is in memory already, as `read_chunk` would."""
        if self._is_known_only_now(tensor):
            # No checksum covers just these bytes, so the file's own chunks are read instead.
            self.read_chunk(tensor, index)
            return
        self._check(self.file_of(tensor), f"tensor {tensor.name!r}", tensor.chunks, index, chunk)
        self._look_at_scales(tensor, tensor.chunks.span(index), chunk)

    def _look_at_scales(self, tensor: Tensor, span: range, chunk: Bytes) -> None:
        if (scales := self._scales) and tensor.type.decodable:
            if tiling := self.stored_tiling(tensor):
                scales.look_at_tiles(tensor, tiling, tiling.tile_rows_in(span), chunk)
            else:
                scales.look(tensor, span.start, chunk)

    def read_source_chunk(self, tensor: Tensor, index: int) -> Bytes:
        """Read a chunk and unpack it into the original GGUF bytes, those of `source_span`."""
        chunk = self.read_chunk(tensor, index)
        tiling = self.stored_tiling(tensor)
        if tiling is None:
            return chunk
        return tiling.undo(chunk, tiling.tile_rows_in(tensor.chunks.span(index)))

    def read_source(self, tensor: Tensor, span: range) -> Bytes:
        """Read any byte range of the original GGUF tensor."""
        out = np.empty(len(span), np.uint8)
        for index in self.chunks_covering(tensor, span):
            held = self.source_span(tensor, index)
            chunk = self.read_source_chunk(tensor, index)
            start = max(span.start, held.start)
            stop = min(span.stop, held.stop)
            wanted = chunk[start - held.start : stop - held.start]
            out[start - span.start : stop - span.start] = wanted
        return out

    def read_unchecked(self, tensor: Tensor, span: range, buffer: Bytes | None = None) -> Bytes:
        """Read whole blocks of a plain GGUF's tensor, ignoring chunks and checksums."""
        assert not self.is_artifact
        out = np.empty(len(span), np.uint8) if buffer is None else buffer[: len(span)]
        self._sources[tensor.file].read_into(out.data, tensor.offset + span.start)
        return out

    def read_rest_chunk(self, file: int, index: int) -> Bytes:
        source = self.manifest.sources[file]
        span = source.rest.span(index)
        what = f"the header and gaps of {source.name!r}"
        out = np.empty(len(span), np.uint8)
        if not self.manifest.weightless:
            return self._read_stored(rest_entry_name(file), what, source.rest, index, out)
        gaps = self.manifest.rest_spans(file)
        for gap, before in zip(gaps, accumulate(map(len, gaps), initial=0), strict=False):
            start = max(span.start, before)
            stop = min(span.stop, before + len(gap))
            if start < stop:
                part = out[start - span.start : stop - span.start]
                self._sources[file].read_into(part.data, gap.start + start - before)
        self._check(self._sources[file], what, source.rest, index, out)
        return out

    def read_gguf_header(self, file: int) -> bytes:
        source = self.manifest.sources[file]
        count = ceil_div(source.header_bytes, source.rest.chunk_bytes)
        # Joining and slicing would hold a large header three times.
        header = io.BytesIO()
        header.writelines(self.read_rest_chunk(file, index).data for index in range(count))
        header.truncate(source.header_bytes)
        return header.getvalue()

    def surrounding_checks(self) -> Iterator[Callable[[], object]]:
        """A check for each run of bytes outside the tensors, which raises if it is damaged."""
        if self._container is None:
            return
        yield self.check_padding
        for file, source in enumerate(self.manifest.sources):
            for index in range(source.rest.count):
                yield partial(self.read_rest_chunk, file, index)

    def check_padding(self) -> None:
        assert self._container is not None
        for entry in self._container.entries.values():
            offset = self._container.data_start + entry.start
            if entry.chunks is None and any(self._file.read(offset, entry.nbytes)):
                raise DamageError(f"{self.path}: the padding at byte {offset} is damaged")

    @cached_property
    def _frame_starts(self) -> dict[str, list[int]]:
        assert self._container is not None
        return {
            name: list(accumulate(entry.chunks.frames, initial=0))
            for name, entry in self._container.entries.items()
            if entry.chunks and entry.chunks.frames
        }

    def chunk_offset(self, entry: str, chunks: Chunks, index: int) -> int:
        """The file offset of a chunk in a self-contained artifact."""
        assert self._container is not None
        within = self._frame_starts[entry][index] if chunks.frames else chunks.span(index).start
        return self._container.data_start + self._container.entries[entry].start + within

    def _read_stored(self, entry: str, what: str, chunks: Chunks, index: int, out: Bytes) -> Bytes:
        size = chunks.frames[index] if chunks.frames else len(out)
        stored = out if size == len(out) else np.empty(size, np.uint8)
        self._file.read_into(stored.data, self.chunk_offset(entry, chunks, index))
        self._check(self._file, what, chunks, index, stored)
        if stored is not out:
            _decompress(stored, out, f"{self.path}: chunk {index} of {what}")
        return out


def _decompress(frame: Bytes, out: Bytes, what: str) -> None:
    try:
        # Checked first, since the decoder allocates whatever the frame declares.
        if zstandard.frame_content_size(frame.data) != len(out):
            raise FormatError(f"{what} does not decompress to its {len(out)} bytes")
        plain = zstandard.ZstdDecompressor().decompress(frame.data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"{what} is not a zstd frame: {error}") from None
    out[:] = np.frombuffer(plain, np.uint8)
