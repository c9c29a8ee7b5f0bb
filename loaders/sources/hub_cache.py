"""Read huggingface_hub's cache, which has a snapshot folder for each commit that a file came from.

A repository's models may lie in several snapshots, and a download that was cut leaves one partly
filled. huggingface_hub itself looks only in the one that a branch points to.
"""

import hashlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qpack.format_spec.base.errors import os_errors
from qpack.loaders.core.cache_folder import cache_folder
from .folders import files_in
from .tags import shards_of

_PREFIX = "models--"
COMMIT = re.compile(r"[0-9A-Za-z]{1,64}")


class CachedRepo:
    def __init__(self, repo: str) -> None:
        self.repo = repo
        self._folder = _root() / f"{_PREFIX}{repo.replace('/', '--')}"

    @staticmethod
    def every() -> Iterator["CachedRepo"]:
        for folder in sorted(_root().glob(f"{_PREFIX}*--*")):
            yield CachedRepo(folder.name.removeprefix(_PREFIX).replace("--", "/", 1))

    def path(self, commit: str, file: str = "") -> Path:
        return self._folder / "snapshots" / commit / file

    def refs(self) -> dict[str, str]:
        """The commit that each branch or tag was last used at. Damaged refs are left out."""
        found = {}
        for name in files_in(self._folder / "refs"):
            with suppress(OSError, ValueError):
                commit = (self._folder / "refs" / name).read_text().strip()
                if COMMIT.fullmatch(commit):
                    found[name] = commit
        return found

    def remember(self, revision: str | None, commit: str) -> None:
        """Point a branch or tag at a commit, which a download by commit does not do."""
        name = revision or "main"
        if name == commit or self.refs().get(name) == commit:
            return
        ref = self._folder / "refs" / name
        with suppress(OSError), self._temporary_folder() as folder:
            ref.parent.mkdir(parents=True, exist_ok=True)
            written = Path(folder, "ref")
            written.write_text(commit)
            written.replace(ref)

    @contextmanager
    def staging(self) -> Iterator[str]:
        """A temporary folder to download a replacement into. One process has it at a time."""
        from filelock import FileLock

        lock = FileLock(_root() / ".locks" / self._folder.name / "qpack.lock")
        with os_errors(f"write to {self._folder}"), lock, self._temporary_folder() as folder:
            yield folder

    def replace(self, path: Path, replacement: Path) -> Path:
        """Put `replacement` behind a snapshot's `path`. Returns where the earlier file is kept."""
        blob = _links_in_cache(path)[-1]
        kept = self._folder / "set-aside" / uuid.uuid4().hex[:8] / path.name
        kept.parent.mkdir(parents=True)
        blob.rename(kept)
        replacement.rename(blob)
        return kept

    def _temporary_folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix=".qpack-", dir=self._folder)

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
        return {
            file
            for snapshot in self._snapshots("main")
            for file in files_in(snapshot, 8)
            if not os.path.exists(snapshot / file)
        }

    def _snapshots(self, revision: str) -> list[Path]:
        """The revision's own snapshot. For main, also those that no other ref has, newest first."""
        refs = self.refs()
        own = self.path(refs.get(revision) or revision)
        if revision != "main":
            return [own]
        others = []
        with suppress(OSError):
            unnamed = [path for path in own.parent.iterdir() if path.name not in refs.values()]
            others = sorted(unnamed, key=lambda path: path.lstat().st_mtime_ns, reverse=True)
        return [own, *others]


def has_checksum(path: Path, sha256: str | None, git_id: str | None) -> bool:
    """Whether a file has the Hub's SHA-256, or git's id if it has none. A match is remembered.

    Any file passes if the Hub withholds the checksum, as it does with asterisks in a gated model.
    """
    wanted = (sha256 or git_id or "").lower()
    if not re.fullmatch("[0-9a-f]{64}" if sha256 else "[0-9a-f]{40}", wanted):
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


def discard_download(path: Path) -> None:
    """Remove a snapshot's file and its blob, which this process must just have downloaded."""
    with os_errors(f"remove the damaged {path}"):
        for link in _links_in_cache(path):
            link.unlink()


def _links_in_cache(path: Path) -> list[Path]:
    """A snapshot's file, and each that its links lead to inside the cache. The last is its blob."""
    links = [path]
    while links[-1].is_symlink():
        target = links[-1].parent / links[-1].readlink()
        if not target.parent.resolve().is_relative_to(_root().resolve()):
            break
        links.append(target)
    return links


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
