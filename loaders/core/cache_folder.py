"""Where qpack keeps compiled kernels, self-test results and autotuning results."""

import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qpack")


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically, since other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
