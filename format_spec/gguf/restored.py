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
    count = len(artifact.sources)
    shards = []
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
        listed = artifact.metadata.get(key)
        actual = source.metadata.get(key)
        # A later release may word its previews differently.
        if listed != actual and not (
            listed
            and actual
            and listed.digest == actual.digest
            and artifact.version > FORMAT_VERSION
        ):
            yield f"metadata key {key!r}"
    for stated_tensor, tensor in zip_longest(artifact.tensors, source.tensors):
        if stated_tensor is None or tensor is None:
            yield f"tensor {(stated_tensor or tensor).name!r}"
            continue
        is_wrongly_empty = not stated_tensor.nbytes and stated_tensor.digest != digest(b"")
        if is_wrongly_empty or not _is_same_tensor(stated_tensor, tensor):
            yield f"tensor {stated_tensor.name!r}"


def _is_same_tensor(stated: Tensor, found: Tensor) -> bool:
    """Compare two descriptions of a tensor. A type that either release lacks is compared by id."""
    both_know = stated.type.block_bytes and found.type.block_bytes
    same_type = stated.type == found.type if both_know else stated.type.id == found.type.id
    return same_type and all(
        getattr(stated, field) == getattr(found, field)
        for field in ("name", "shape", "file", "offset")
    )
