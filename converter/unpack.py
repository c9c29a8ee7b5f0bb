"""Give back the GGUF that an artifact was made from."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from ..format_spec.artifact.manifest import SourceFile
from ..format_spec.base.digests import Bytes, running_digest
from ..format_spec.base.errors import DamageError, os_errors
from ..format_spec.base.input_file import StrPath
from ..format_spec.base.workers import Progress, Tally, in_order
from ..format_spec.store import Store
from .output import writing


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
        with (
            _destinations(Path(output), sources) as paths,
            writing(paths, store.files, force) as outputs,
        ):
            for file, out in enumerate(outputs):
                with closing(source_bytes(store, file)) as pieces:
                    for _, piece in pieces:
                        out.append(piece.data)
                        tally.add(len(piece))
    return paths


@contextmanager
def _destinations(output: Path, sources: Sequence[SourceFile]) -> Iterator[list[Path]]:
    if len(sources) == 1:
        yield [output]
        return
    with os_errors(f"make the folder {output} for a split model's shards"):
        is_new = not output.exists()
        output.mkdir(exist_ok=True)
    try:
        yield [output / source.local_name for source in sources]
    except BaseException:
        if is_new:
            with suppress(OSError):
                output.rmdir()
        raise


def source_bytes(store: Store, file: int) -> Generator[tuple[str | None, Bytes], None, None]:
    """A source file from start to end, in pieces, each with the name of the tensor it is in."""
    manifest = store.manifest
    tensors = manifest.tensors_in(file)
    rest = (store.read_rest_chunk(file, i) for i in range(manifest.sources[file].rest.count))
    jobs = (partial(store.read_source_chunk, t, i) for t in tensors for i in range(t.chunks.count))
    unused: Bytes = np.zeros(0, np.uint8)
    with closing(in_order(jobs)) as chunks:
        for gap, tensor in zip(manifest.rest_spans(file), [*tensors, None], strict=True):
            left = len(gap)
            while left:
                unused = unused if len(unused) else next(rest)
                piece, unused = unused[:left], unused[left:]
                left -= len(piece)
                yield None, piece
            if tensor is None:
                break
            whole = running_digest()
            for chunk in islice(chunks, tensor.chunks.count):
                whole.update(chunk.data)
                yield tensor.name, chunk
            if whole.hexdigest() != tensor.digest:
                raise DamageError(
                    f"{store.path} is damaged: tensor {tensor.name!r} does not unpack to its digest"
                )
