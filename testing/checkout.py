"""A copy of the package's sources, to build a wheel from."""

import os
import shutil
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_FILES = ["pyproject.toml", "setup.py", "README.md"]
_FOLDERS = ["qpack", "converter", "format_spec", "loaders"]


def copy_as_on_windows(copy: Path) -> None:
    """Fill the folder `copy` as Windows' git would, which makes a text file of each link."""
    for name in _FILES:
        shutil.copy(_ROOT / name, copy)
    for name in _FOLDERS:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_ROOT / name, copy / name, symlinks=True, ignore=ignore)
    for link in [path for path in (copy / "qpack").iterdir() if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
