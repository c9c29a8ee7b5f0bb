"""The input of a conversion: a GGUF's bytes, read from that file or restored from an artifact."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Protocol

import numpy as np

from qpack.format_spec.artifact.manifest import Manifest, Tensor
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DamageError, FormatError
from qpack.format_spec.gguf.restored import disagreements, source_manifest
from qpack.format_spec.store import Store
from .unpack import rest_chunks, tensor_chunks


class Origin(Protocol):
    """Provides reads of a GGUF's bytes, each as a function that can run on any thread.

    Ask in order: first every file's `rest` (its bytes outside tensors), then every tensor's blocks.
    """

    manifest: Manifest

    def rest(self, file: int, index: int) -> Callable[[], Bytes]: ...

    def blocks(self, tensor: Tensor, span: range, buffer: Bytes) -> Callable[[], Bytes]: ...


class GgufOrigin:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.manifest = store.manifest

    def rest(self, file: int, index: int) -> Callable[[], Bytes]:
        return partial(self._store.read_rest_chunk, file, index)

    def blocks(self, tensor: Tensor, span: range, buffer: Bytes) -> Callable[[], Bytes]:
        return partial(self._store.read_unchecked, tensor, span, buffer)


class ArtifactOrigin:
    """Restores a GGUF's bytes from an artifact, checking and unpacking each chunk only once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        store.open_sources()
        store.check_padding()
        self.manifest = source_manifest(store.manifest, store.read_gguf_header)
        if wrong := next(disagreements(store.manifest, self.manifest), None):
            raise DamageError(f"{store.path} is damaged: its GGUF's header disagrees on {wrong}")
        for tensor in self.manifest.tensors:
            if tensor.nbytes != store.as_stated(tensor).nbytes:
                raise FormatError(
                    f"the release that wrote {store.path} sized tensor {tensor.name!r} otherwise; "
                    "run `qpack unpack`, and convert its GGUF"
                )
        self._pieces = self._stream()
        self._unused: Bytes = np.zeros(0, np.uint8)

    def rest(self, file: int, index: int) -> Callable[[], Bytes]:
        return self._take(np.empty(len(self.manifest.sources[file].rest.span(index)), np.uint8))

    def blocks(self, tensor: Tensor, span: range, buffer: Bytes) -> Callable[[], Bytes]:
        return self._take(buffer[: len(span)])

    def close(self) -> None:
        self._pieces.close()

    def _stream(self) -> Generator[Bytes, None, None]:
        for file in range(len(self.manifest.sources)):
            yield from rest_chunks(self._store, file)
        yield from tensor_chunks(self._store, self._store.manifest.tensors)

    def _take(self, out: Bytes) -> Callable[[], Bytes]:
        left = out
        while len(left):
            held = self._unused if len(self._unused) else next(self._pieces)
            count = min(len(left), len(held))
            left[:count] = held[:count]
            left = left[count:]
            self._unused = held[count:]
        return lambda: out


def origin_of(store: Store) -> AbstractContextManager[Origin]:
    return closing(ArtifactOrigin(store)) if store.is_artifact else nullcontext(GgufOrigin(store))
