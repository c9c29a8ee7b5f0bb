"""A repository's files: at one commit on the Hub, or as far as they are cached."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from qpack.format_spec.base.errors import QpackError, warn
from qpack.format_spec.base.limits import MIB
from .hub_cache import COMMIT, CachedRepo, discard_download, has_checksum
from .names import HubName
from .side_files import kind_of_file, kind_of_start

# A header ends with its tensors' names, after the vocabulary.
_HEADER_BYTES = 32 * MIB


class Repository(Protocol):
    """`place` is what errors call it."""

    place: str
    files: Collection[str]

    def is_model(self, file: str) -> bool:
        """Whether the header leaves open that this is a model. The file is not downloaded."""

    def fetch(self, file: str) -> Path: ...


class Cached:
    def __init__(self, name: HubName, place: str) -> None:
        self._paths = CachedRepo(name.repo).files(name.revision)
        self.place = place
        self.files: Collection[str] = self._paths.keys()

    def is_model(self, file: str) -> bool:
        return file not in self._paths or not kind_of_file(self._paths[file])

    def fetch(self, file: str) -> Path:
        return self._paths[file]


class Online:
    """Every file comes from the `commit` that was listed, whatever is pushed meanwhile."""

    def __init__(self, name: HubName) -> None:
        from huggingface_hub import constants, model_info

        self._timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = model_info(
            name.repo, revision=name.revision, timeout=self._timeout, files_metadata=True
        )
        if not (info.sha and COMMIT.fullmatch(info.sha)):
            raise ValueError(f"{constants.ENDPOINT} names no commit")
        self._listed = {sibling.rfilename: sibling for sibling in info.siblings or ()}
        self._repo = name.repo
        self._cache = CachedRepo(name.repo)
        self.commit = info.sha
        self.place = name.repo
        self.files: Collection[str] = self._listed.keys()

    def is_model(self, file: str) -> bool:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if os.path.exists(path := self._cache.path(self.commit, file)):
            return not kind_of_file(path)
        start = bytearray()
        headers = build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
        request = get_session().stream(
            "GET", self._url(file), headers=headers, timeout=self._timeout, follow_redirects=True
        )
        # If this fails, so will the download, which says why.
        with suppress(Exception), request as response:
            for piece in response.iter_bytes():
                start += piece
                if len(start) >= _HEADER_BYTES:
                    break
        return not kind_of_start(bytes(start))

    def fetch(self, file: str) -> Path:
        """The file, downloaded if need be, once it has the checksum that the Hub lists."""
        from huggingface_hub import hf_hub_download

        path = self._cache.path(self.commit, file)
        is_new = False
        if not os.path.exists(path):
            with self._downloading(file):
                # A download only links to a blob that another commit or repository has brought.
                plan = hf_hub_download(self._repo, file, revision=self.commit, dry_run=True)
                is_new = not plan.is_cached
                path = Path(hf_hub_download(self._repo, file, revision=self.commit))
        if self._has_checksum(file, path):
            return path
        if is_new:
            discard_download(path)
            raise self._damaged_download(file)
        try:
            self._replace(file, path)
        except QpackError as error:
            raise QpackError(
                f"{path} does not have the Hub's checksum, and is left as it is: {error}"
            ) from error
        return path

    def _replace(self, file: str, path: Path) -> None:
        """Download a cached file again. The cached one is kept, since it may have been edited."""
        from huggingface_hub import hf_hub_download

        with self._cache.staging() as folder:
            # Another process may have replaced it while this one waited for its turn.
            if self._has_checksum(file, path):
                return
            with self._downloading(file):
                link = hf_hub_download(self._repo, file, revision=self.commit, cache_dir=folder)
            fresh = Path(link).resolve()
            if not self._has_checksum(file, fresh):
                raise self._damaged_download(file)
            kept = self._cache.replace(path, fresh)
        warn(
            f"the cached {file} did not have the Hub's checksum, so it was downloaded again; "
            f"the earlier file is now {kept}"
        )

    def _has_checksum(self, file: str, path: Path) -> bool:
        listed = self._listed[file]
        if listed.lfs:
            # Its id in git is that of the LFS pointer.
            return has_checksum(path, listed.lfs.sha256, None)
        return has_checksum(path, None, listed.blob_id)

    def _damaged_download(self, file: str) -> QpackError:
        return QpackError(
            f"the download of {file} from {self._repo} does not have the checksum that the Hub "
            "lists, so it was removed; try again"
        )

    @contextmanager
    def _downloading(self, file: str) -> Iterator[None]:
        """Check that the Hub gives this file out, and name the cause if its download fails."""
        from huggingface_hub import get_hf_file_metadata

        try:
            try:
                # The download would ask a silent Hub again and again, for minutes, and would
                # report a refusal as a bad connection.
                get_hf_file_metadata(self._url(file), timeout=self._timeout)
            except Exception as error:
                if _status(error) not in (429, 500, 502, 503, 504):
                    raise
            yield
        except Exception as error:
            message = f"cannot download {file} from {self._repo}: {cause_of(error)}"
            if file in self._cache.files(None):
                message += "; HF_HUB_OFFLINE=1 uses the earlier copy in the cache"
            raise QpackError(message) from error

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._repo, file, revision=self.commit)


def cause_of(error: BaseException) -> str:
    """Why a request failed. The classes of network errors differ between huggingface_hub's."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub, and sign in with `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"the Hub answers {_status(error)}: it has no such repository, or it is private and "
            "needs `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, errors.HfHubHTTPError):
        detail = f" ({error.server_message})" if error.server_message else ""
        return f"the Hub answers {_status(error)} {error.response.reason_phrase}{detail}"
    text = " ".join(str(error).split()) or type(error).__name__
    return text if isinstance(error, OSError | ValueError) else f"{constants.ENDPOINT}: {text}"


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
