"""Notices a model file that is replaced while vLLM starts, whose processes each open it anew."""

import hashlib
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from qpack.format_spec.base.errors import DamageError
from qpack.format_spec.store import Store

# The key in `model_loader_extra_config` under which a fingerprint reaches the ranks.
FINGERPRINT = "fingerprint"


@contextmanager
def unchanged(
    path: str, source: str | None, expected: dict[str, str] | None = None
) -> Iterator[dict[str, str]]:
    """Gives the file's fingerprint, and raises if that differs before and after the block."""

    def checked(earlier: dict[str, str]) -> dict[str, str]:
        now = _fingerprint(path, source)
        if any(now[key] != earlier[key] for key in now.keys() & earlier.keys()):
            raise DamageError(f"{path} changed while the server was starting; start it again")
        return now | earlier

    first = checked(expected or {})
    yield first
    checked(first)


def _fingerprint(path: str, source: str | None) -> dict[str, str]:
    """Under Ray, another machine has its own copy, of which only the header can be compared."""
    with Store(path, source) as store:
        store.open_sources()
        stats = [(file.opened.st_ino, file.size, file.opened.st_mtime_ns) for file in store.files]
        header = hashlib.sha256(store.read_gguf_header(0)).hexdigest()
    return {"header": header, f"files on {socket.gethostname()}": repr(stats)}
