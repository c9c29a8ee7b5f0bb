"""Saves a configuration or a tokenizer to a folder, the only form that vLLM's processes read."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from qpack.format_spec.base.errors import os_errors


def publish(cache: Path, *items: Any) -> str:
    """Saves `items` in a folder that is named by their checksum, and so is never stale.

    The name is the same at each start, as vLLM's cache of compiled code needs.
    """
    with os_errors(f"write to {cache} (VLLM_CACHE_ROOT moves it)"):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            for item in items:
                item.save_pretrained(scratch)
            files = [
                path.relative_to(scratch)
                for path in sorted(Path(scratch).rglob("*"))
                if path.is_file()
            ]
            digest = hashlib.sha256()
            for file in files:
                digest.update(bytes(file) + b"\0" + Path(scratch, file).read_bytes() + b"\0")
            folder = cache / digest.hexdigest()[:32]
            # Another server may be reading these files. Each is replaced atomically, by the same
            # bytes.
            for file in files:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, file).replace(folder / file)
    return str(folder)
