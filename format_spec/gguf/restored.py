"""Read the GGUF headers that an artifact keeps, and compare its manifest with them."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from qpack.format_spec.artifact.manifest import FORMAT_VERSION, Manifest, Tensor
from qpack.format_spec.base.digests import digest
from qpack.format_spec.base.errors import DamageError, FormatError
from .file import describe_header
from .header import walk_header
from .shards import join_shards


def source_manifest(artifact: Manifest, read_header: Callable[[int], bytes]) -> Manifest:
    """The manifest of the artifact's original GGUF. `read_header` takes a file index."""
    count, shards = len(artifact.sources), []
    for index, source in enumerate(artifact.sources):
        try:
            shard = describe_header(walk_header(read_header(index)), source.nbytes)
        except FormatError as error:
            raise DamageError(f"the header of {source.name!r} is not a GGUF's: {error}") from None
        if (shard.shard_index, shard.shard_count or 1) != (index, count):
            raise DamageError(f"{source.name!r} is not shard {index + 1} of {count}")
        shards.append((source.local_name, source.nbytes, shard))
    return join_shards(shards)


def disagreements(artifact: Manifest, source: Manifest) -> Iterator[str]:
    """The parts of an artifact's manifest that are not what `source_manifest` found."""
    for stated, found in zip(artifact.sources, source.sources, strict=True):
        if stated.header_bytes != found.header_bytes:
            yield f"the header's size in {stated.name!r}"
    if artifact.architecture != source.architecture:
        yield "the architecture"
    for key in sorted(artifact.metadata.keys() | source.metadata.keys()):
        x, y = artifact.metadata.get(key), source.metadata.get(key)
        # A later release may word its previews differently.
        if x != y and not (x and y and x.digest == y.digest and artifact.version > FORMAT_VERSION):
            yield f"metadata key {key!r}"
    for a, b in zip_longest(artifact.tensors, source.tensors):
        if not (a and b and _is_same_tensor(a, b)) or (not a.nbytes and a.digest != digest(b"")):
            yield f"tensor {(a or b).name!r}"


def _is_same_tensor(a: Tensor, b: Tensor) -> bool:
    """Compare two descriptions of a tensor. A type that either release lacks is compared by id."""
    both_know = a.type.block_bytes and b.type.block_bytes
    same_type = a.type == b.type if both_know else a.type.id == b.type.id
    return same_type and all(
        getattr(a, field) == getattr(b, field) for field in ("name", "shape", "file", "offset")
    )
