"""Turn any name of a model into a local path."""

import os
import re
from typing import TypeGuard, TypeVar

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.paths import StrPath
from . import ollama
from .download import download
from .folders import model_in
from .names import HubName, is_bare_repo

_Given = TypeVar("_Given", bound=StrPath)


def locate(model: _Given, source: _Given | None = None) -> tuple[_Given | str, _Given | str | None]:
    """The local paths of a model and its source GGUF. The path of a file is returned unchanged.

    For a weightless artifact on the Hub, the GGUF next to it is downloaded too, unless `source` is
    given. A `source` that is a folder stays one, since the artifact knows its files' names.
    """
    # A mistake in either name is reported before anything is downloaded.
    found = _meaning(model)
    found_source = _meaning(source)
    if isinstance(found, HubName):
        found = download(found, with_source=source is None)
    elif isinstance(model, str | os.PathLike) and os.path.isdir(model):
        found = model_in(os.fsdecode(model))
    if isinstance(found_source, HubName):
        found_source = download(found_source, with_source=False)
    return found or model, found_source or source


def modelfile_of(name: object) -> ollama.Modelfile:
    """The settings that come with a model's name. Several names may share one file."""
    model = ollama.find(name) if _may_be_name(name) else None
    return model.modelfile() if model else ollama.Modelfile()


def _may_be_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and not os.path.lexists(name)


def _meaning(name: object) -> str | HubName | None:
    """The path of one of Ollama's models, or a name on the Hub. None for an ordinary path."""
    if not _may_be_name(name):
        return None
    if model := ollama.find(name):
        return str(model.gguf())
    if on_hub := HubName.parse(name):
        return on_hub
    ollama.refuse_if_meant(name)
    if is_bare_repo(name):
        raise UsageError(
            f"cannot read {name}: No such file or directory; "
            f"for the model on the Hugging Face Hub, write hf://{name}"
        )
    if re.match(r"https?://", name):
        raise UsageError(f"{name} is not on the Hugging Face Hub; download it, and name the file")
    return None
