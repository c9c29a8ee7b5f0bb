"""Read huggingface_hub's cache, which has a snapshot folder for each commit that a file came from.

A repository's models may lie in several snapshots, and a download that was cut leaves one partly
filled. huggingface_hub itself looks only in the one that a branch points to.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from qpack.format_spec.base.errors import os_errors
from qpack.loaders.core.cache_folder import cache_folder
from .folders import files_in
from .tags import shards_of

_PREFIX = "models--"


class CachedRepo:
    def __init__(self, repo: str) -> None:
        self.repo, self._folder = repo, _root() / f"{_PREFIX}{repo.replace('/', '--')}"

    @staticmethod
    def every() -> Iterator["CachedRepo"]:
        for folder in sorted(_root().glob(f"{_PREFIX}*--*")):
            yield CachedRepo(folder.name.removeprefix(_PREFIX).replace("--", "/", 1))

    def path(self, commit: str, file: str = "") -> Path:
        return self._folder / "snapshots" / commit / file

    def refs(self) -> dict[str, str]:
        """The commit that each branch or tag was at when it was last used."""
        found = {}
        for name in files_in(self._folder / "refs"):
            with suppress(OSError, ValueError):
                found[name] = (self._folder / "refs" / name).read_text().strip()
        return found

    def remember(self, revision: str | None, commit: str) -> None:
        """Point a branch or tag at a commit, which a download by commit does not do."""
        if (name := revision or "main") != commit and self.refs().get(name) != commit:
            with suppress(OSError):
                (ref := self._folder / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)

    def files(self, revision: str | None) -> dict[str, Path]:
        """Where the latest copy of each file is. A split model's all come from one commit."""
        found: dict[str, Path] = {}
        partial: dict[str, Path] = {}
        for snapshot in self._snapshots(revision or "main"):
            held = {file for file in files_in(snapshot, 8) if os.path.exists(snapshot / file)}
            while held:
                shards = shards_of(file := held.pop())
                here = {file, *held.intersection(shards)}
                held -= here
                into = found if len(here) == len(shards) else partial
                if into.keys().isdisjoint(shards):
                    into |= {name: snapshot / name for name in here}
        return partial | found

    def lost_files(self) -> set[str]:
        """Files whose link in a snapshot has no blob behind it."""
        snapshots = self._snapshots("main")
        return {f for one in snapshots for f in files_in(one, 8) if not os.path.exists(one / f)}

    def _snapshots(self, revision: str) -> list[Path]:
        """The revision's own snapshot. For main, also those that no other ref has, newest first."""
        refs = self.refs()
        own = self.path(refs.get(revision) or revision)
        if revision != "main":
            return [own]
        others = []
        with suppress(OSError):
            unnamed = [one for one in own.parent.iterdir() if one.name not in refs.values()]
            others = sorted(unnamed, key=lambda one: one.lstat().st_mtime_ns, reverse=True)
        return [own, *others]


def has_checksum(path: Path, sha256: str | None, git_id: str | None) -> bool:
    """Whether a file has the Hub's SHA-256, or git's id if it has none. A match is remembered."""
    if not (wanted := sha256 or git_id):
        return True
    with os_errors(f"read {path}"):
        status = path.stat()
        key = f"{wanted} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
        mark = cache_folder() / "checked-downloads" / hashlib.sha256(key.encode()).hexdigest()
        if os.path.exists(mark):
            return True
        digest = hashlib.sha256() if sha256 else hashlib.sha1(b"blob %d\0" % status.st_size)
        with path.open("rb") as file:
            if hashlib.file_digest(file, lambda: digest).hexdigest() != wanted:
                return False
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return True


def discard(path: Path) -> None:
    """Remove a snapshot's file, and what its links lead to inside the cache."""
    root = os.path.realpath(_root())
    with os_errors(f"remove the damaged {path}"):
        while os.path.lexists(path) and path.parent.resolve().is_relative_to(root):
            following = path.parent / os.readlink(path) if path.is_symlink() else path
            path.unlink()
            path = following


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
