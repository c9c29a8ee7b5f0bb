"""Restore the GGUF that an artifact was made from."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.base.digests import Bytes, running_digest
from qpack.format_spec.base.errors import DamageError, os_errors
from qpack.format_spec.base.paths import StrPath, as_path
from qpack.format_spec.base.workers import Progress, Tally, in_order
from qpack.format_spec.store import Store
from .chunk_jobs import chunk_jobs
from .output import Output, file_to_write, writing
from .shard_set import write_shards


def unpack(
    artifact: StrPath,
    output: StrPath,
    source: StrPath | None = None,
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> list[Path]:
    with Store(artifact, source) as store:
        store.require_artifact()
        store.open_sources()
        sources = store.manifest.sources
        tally = Tally(sum(source.nbytes for source in sources), progress)

        def fill(file: int, out: Output) -> None:
            with closing(source_bytes(store, file)) as pieces:
                for _, piece in pieces:
                    out.append(piece.data)
                    tally.add(len(piece))

        if len(sources) == 1:
            with writing(file_to_write(output), store.files, force) as out:
                fill(0, out)
            return [out.path]
        with _making(as_path(output, "the output")) as folder:
            paths = [folder / source.local_name for source in sources]
            write_shards(paths, store.files, force, fill)
        return paths


@contextmanager
def _making(folder: Path) -> Iterator[Path]:
    with os_errors(f"make the folder {folder} for a split model's shards"):
        is_new = not folder.exists()
        folder.mkdir(exist_ok=True)
    try:
        yield folder
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


def source_bytes(store: Store, file: int) -> Generator[tuple[str | None, Bytes], None, None]:
    """A GGUF file's bytes from start to end, in pieces, each with its tensor's name or None."""
    tensors = store.manifest.tensors_in(file)
    rest = rest_chunks(store, file)
    unused: Bytes = np.zeros(0, np.uint8)
    with closing(tensor_chunks(store, tensors)) as chunks:
        for gap, tensor in zip(store.manifest.rest_spans(file), [*tensors, None], strict=True):
            left = len(gap)
            while left:
                unused = unused if len(unused) else next(rest)
                piece = unused[:left]
                unused = unused[left:]
                left -= len(piece)
                yield None, piece
            if tensor:
                yield from ((tensor.name, chunk) for chunk in islice(chunks, tensor.chunks.count))


def rest_chunks(store: Store, file: int) -> Iterator[Bytes]:
    count = store.manifest.sources[file].rest.count
    return (store.read_rest_chunk(file, index) for index in range(count))


def tensor_chunks(store: Store, tensors: Sequence[Tensor]) -> Generator[Bytes, None, None]:
    """The tensors' GGUF bytes. A tensor's checksum is verified before its last chunk is yielded."""
    jobs = chunk_jobs(store.read_source_chunk, tensors)
    with closing(in_order(jobs)) as chunks:
        for tensor in tensors:
            whole = running_digest()
            for count, chunk in enumerate(islice(chunks, tensor.chunks.count), 1):
                whole.update(chunk.data)
                if count == tensor.chunks.count and whole.hexdigest() != tensor.digest:
                    raise wrong_digest(store, tensor)
                yield chunk


def wrong_digest(store: Store, tensor: Tensor) -> DamageError:
    return DamageError(
        f"{store.path} is damaged: tensor {tensor.name!r} does not unpack to its checksum"
    )
