"""Find the GGUF that a weightless artifact takes its weights from."""

import os
from collections.abc import Callable
from pathlib import Path

from qpack.format_spec.artifact.manifest import Manifest
from qpack.format_spec.base.errors import DamageError, MissingSourceError, option
from qpack.format_spec.base.input_file import InputFile
from .shards import shard_paths


def open_sources(
    artifact: Path, manifest: Manifest, given: Path | None, open_file: Callable[[Path], InputFile]
) -> list[InputFile]:
    """Open each shard and check its size. `given` is a shard or a folder that the user named."""
    files = []
    for path, expected in zip(_paths(artifact, manifest, given), manifest.sources, strict=True):
        if not os.path.exists(path):
            raise MissingSourceError(
                f"the source of {artifact} is missing: there is no {path}; "
                f"give its place with {option('source')}"
            )
        file = open_file(path)
        files.append(file)
        if file.size != expected.nbytes:
            inside = manifest.tensors_in(len(files) - 1)
            cut = [tensor.name for tensor in inside if tensor.offset + tensor.nbytes > file.size]
            raise DamageError(
                f"{path} is not the source of {artifact}: {file.size} bytes found, "
                f"{expected.nbytes} expected" + (f" (it ends in {cut[0]!r})" if cut else "")
            )
    return files


def _paths(artifact: Path, manifest: Manifest, given: Path | None) -> list[Path]:
    names = [source.local_name for source in manifest.sources]
    if given is None:
        folders = [artifact.parent, artifact.resolve().parent]
        folder = next(
            (folder for folder in folders if os.path.exists(folder / names[0])), folders[0]
        )
    elif os.path.isdir(given):
        folder = given
    else:
        return shard_paths(given, len(names)) if len(names) > 1 else [given]
    return [folder / name for name in names]
