"""Opens a model's tokenizer: the file's own, or one that the user gives in its place."""

import os
from importlib.util import find_spec
from pathlib import Path

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.core.arrays import describe
from qpack.loaders.models.header import Header
from .file_tokenizer import FileTokenizer
from .folder import FILES, VOCABULARY_FILE, FolderTokenizer
from .interface import Tokenizer
from .wrapped import (
    WrappedTokenizer,
    is_from_transformers,
    load_with_transformers,
    loading_tokenizer,
)


def open_tokenizer(header: Header, embedding_rows: int, given: object = None) -> Tokenizer:
    """`given` is a folder, a Hub repository, a `Tokenizer` or a transformers tokenizer."""
    if given is None:
        return FileTokenizer(header, embedding_rows)
    if isinstance(given, Tokenizer):
        return given
    if is_from_transformers(given):
        return WrappedTokenizer(given)
    name = tokenizer_name(given)
    with loading_tokenizer(name):
        folder = Path(name) if os.path.isdir(name) else _download(name)
        if (folder / VOCABULARY_FILE).is_file():
            return FolderTokenizer(folder)
        if find_spec("transformers") is None:
            raise ValueError(
                f"it has no {VOCABULARY_FILE}, and other forms need transformers, which is not "
                "installed"
            )
    return WrappedTokenizer(load_with_transformers(name))


def tokenizer_name(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"tokenizer is {describe(given)}, not a tokenizer, name or folder")
    return os.fsdecode(given)


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(repository, allow_patterns=list(FILES)))
    except HFValidationError:
        raise ValueError("it is neither a folder nor the name of a Hub repository") from None
