"""Open a GGUF with all of its shards, and describe it as a manifest without tensor checksums."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from qpack.format_spec.artifact.manifest import (
    FORMAT_VERSION,
    Manifest,
    SourceFile,
    Target,
    cut_into_chunks,
)
from qpack.format_spec.base import limits
from qpack.format_spec.base.errors import FormatError, first_and_more, warn
from qpack.format_spec.base.input_file import InputFile
from .file import GgufFile, read_gguf

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(.*)", re.DOTALL)


def model_name(path: Path) -> str:
    """A file's name without its shard number and .gguf."""
    match = _SHARD_NAME.fullmatch(path.name)
    return match[1] if match else re.sub(r"(?i)(?<=.)\.gguf$", "", path.name)


def retargeted_name(artifact: Path, arch: str) -> str:
    return f"{artifact.name.removesuffix('.qpack')}-{arch}.qpack"


def shard_paths(path: Path, count: int) -> list[Path]:
    # Try the path as given first: in the Hub's cache, it is a symlink to a blob named by its hash.
    for candidate in (path, Path(os.path.realpath(path))):
        if match := _SHARD_NAME.fullmatch(candidate.name):
            names = (f"{match[1]}-{index + 1:05}-of-{count:05}{match[2]}" for index in range(count))
            return [candidate.with_name(name) for name in names]
    raise FormatError(
        f"{path} is one of {count} shards, but its name does not lead to the others; "
        f"name them like MODEL-00001-of-{count:05}.gguf"
    )


def open_gguf(
    given: InputFile, open_shard: Callable[[Path], InputFile]
) -> tuple[Manifest, list[InputFile]]:
    first = read_gguf(given)
    shards = [(given, first)] if first.shard_count < 2 else _open_shards(given, first, open_shard)
    _check_names_are_unique(shards)
    manifest = join_shards([(file.path.name, file.size, shard) for file, shard in shards])
    tensors = manifest.tensors
    for kind in dict.fromkeys(tensor.type for tensor in tensors if not tensor.type.known):
        names = first_and_more([repr(tensor.name) for tensor in tensors if tensor.type == kind])
        warn(f"{given.path}: {kind.name} is unknown; {names} can only be carried")
    return manifest, [file for file, _ in shards]


def join_shards(shards: Sequence[tuple[str, int, GgufFile]]) -> Manifest:
    """Build one manifest from the (file name, file size, parsed file) of each shard."""
    metadata = shards[0][2].metadata
    architecture = metadata.get("general.architecture")
    return Manifest(
        version=FORMAT_VERSION,
        requires=(),
        annotations={},
        storage="weightless",
        architecture=architecture.preview if architecture else "",
        target=Target("", ""),
        layouts={},
        sources=tuple(_source_file(*shard) for shard in shards),
        metadata=metadata,
        tensors=tuple(
            replace(tensor, file=index)
            for index, (*_, shard) in enumerate(shards)
            for tensor in shard.tensors
        ),
    )


def _open_shards(
    given: InputFile, first: GgufFile, open_shard: Callable[[Path], InputFile]
) -> list[tuple[InputFile, GgufFile]]:
    count = first.shard_count
    limits.enforce(f"{given.path}: the number of shards", count, limits.MAX_SHARDS)
    tensors = first.tensors_in_all_shards
    limits.enforce(f"{given.path}: the number of tensors", tensors, limits.MAX_TENSORS)
    shards = []
    for index, path in enumerate(shard_paths(given.path, count)):
        if not os.path.exists(path):
            raise FormatError(f"shard {index + 1} of {count} is missing: {path}; download it")
        file = open_shard(path)
        shard = first if os.path.samestat(file.opened, given.opened) else read_gguf(file)
        found = (shard.shard_index, shard.shard_count, shard.tensors_in_all_shards)
        if found != (index, count, tensors):
            raise FormatError(
                f"{path} is a foreign shard: it is number {found[0] + 1} of {found[1]} with "
                f"{found[2]} tensors in all, where {given.path.name} needs number {index + 1} of "
                f"{count} with {tensors}"
            )
        shards.append((file, shard))
        if sum(len(shard.tensors) for _, shard in shards) > limits.MAX_TENSORS:
            break
    if (total := sum(len(shard.tensors) for _, shard in shards)) != tensors:
        held = ", ".join(f"{file.path.name} has {len(shard.tensors)}" for file, shard in shards)
        raise FormatError(
            f"a shard is foreign: the model has {tensors} tensors, "
            f"but the shards have {total} ({held})"
        )
    if not any(shard is first for _, shard in shards):
        raise FormatError(f"{given.path} is a foreign shard: its name and its header disagree")
    return shards


def _check_names_are_unique(shards: list[tuple[InputFile, GgufFile]]) -> None:
    holders: dict[str, InputFile] = {}
    for file, shard in shards:
        for tensor in shard.tensors:
            if (other := holders.setdefault(tensor.name, file)) is not file:
                raise FormatError(
                    f"{file.path} or {other.path} is a foreign shard: both hold {tensor.name!r}"
                )


def _source_file(local_name: str, nbytes: int, shard: GgufFile) -> SourceFile:
    rest = cut_into_chunks(nbytes - sum(tensor.nbytes for tensor in shard.tensors))
    exact = os.fsencode(local_name)
    name = exact.decode(errors="replace")
    name_hex = "" if name.encode() == exact else exact.hex()
    return SourceFile(name, nbytes, shard.header_bytes, rest, name_hex)
