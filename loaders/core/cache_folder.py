"""Where qpack keeps compiled kernels, self-test results and autotuning results."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """$XDG_CACHE_HOME moves it on Windows too."""
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen, "qpack")
    try:
        return platformdirs.user_cache_path("qpack", appauthor=False)
    except RuntimeError:
        # A user with no home folder gets a cache that cannot be written, and does without.
        return Path(os.devnull, "qpack")


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically, since other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
