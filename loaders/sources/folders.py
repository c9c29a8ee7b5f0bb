"""Find the models in a folder, and the folders where LM Studio keeps its own."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from qpack.format_spec.base.errors import UsageError, os_errors
from .side_files import ADAPTER, kind_of_file
from .tags import models_among, refuse_safetensors, shards_of

# Enough for publisher/repository/quantization/model.gguf.
_DEPTH = 3
_MOST_LISTED = 20


class _Settings(msgspec.Struct, rename="camel"):
    downloads_folder: str


def model_in(folder: str) -> str:
    """The path of a folder's one model."""
    with os_errors(f"read {folder}"):
        os.scandir(folder).close()
    if len(models := models_in(folder)) == 1:
        return os.path.join(folder, models[0])
    if not models:
        files = list(files_in(folder))
        refuse_safetensors(folder, files)
        if any(kind_of_file(os.path.join(folder, file)) == ADAPTER for file in models_among(files)):
            raise UsageError(f"{folder} holds {ADAPTER}")
        raise UsageError(f"{folder} is a directory that holds no GGUF or artifact of a model")
    paths = ", ".join(os.path.join(folder, model) for model in models[:_MOST_LISTED])
    more = f" and {len(models) - _MOST_LISTED} more" if models[_MOST_LISTED:] else ""
    raise UsageError(f"{folder} holds {len(models)} models, so name one: {paths}{more}")


def models_in(folder: str) -> list[str]:
    """The first file of each model in a folder or below it, as a relative path."""
    files = set(files_in(folder))
    # A split model that lacks its first shard still counts, and opening it says what is missing.
    firsts = (min(files.intersection(shards_of(m)), default=m) for m in models_among(files))
    return [file for file in firsts if not kind_of_file(os.path.join(folder, file))]


def files_in(folder: str | Path, depth: int = _DEPTH) -> Iterator[str]:
    """Relative paths, leaving out hidden files and folders that cannot be read."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not os.path.isdir(entry):
                yield entry.name
            elif depth:
                yield from (f"{entry.name}/{file}" for file in files_in(entry.path, depth - 1))


def lm_studio_folders() -> list[Path]:
    """The default folders of its releases, and those that its settings name."""
    user = Path(os.path.expanduser("~"))
    homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
    with suppress(OSError):
        if moved := os.fsdecode((user / ".lmstudio-home-pointer").read_bytes()).strip():
            homes.append(Path(moved))
    folders = [home / "models" for home in homes]
    with suppress(RuntimeError):  # The user has no home folder.
        homes.append(platformdirs.user_config_path("LM Studio", appauthor=False, roaming=True))
    for home in homes:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            settings = msgspec.json.decode((home / "settings.json").read_bytes(), type=_Settings)
            folders.append(Path(os.path.expanduser(settings.downloads_folder)))
    existing = (folder for folder in folders if folder.is_absolute() and os.path.isdir(folder))
    return list({os.path.realpath(folder): folder for folder in existing}.values())
