"""Turn a model's name into a local path, through huggingface_hub and its cache."""

from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

from qpack.format_spec.artifact.container import read_container
from qpack.format_spec.base.errors import DamageError, FormatError, QpackError, UsageError
from qpack.format_spec.base.input_file import InputFile, StrPath
from qpack.format_spec.gguf.header import preview_value, walk_header
from qpack.loaders.core.extras import require_extra
from .names import HubName

_Given = TypeVar("_Given", bound=StrPath)

_COMPANIONS = {
    ("general.architecture", "clip"): "a projector",
    ("general.type", "mmproj"): "a projector",
    ("general.type", "imatrix"): "an importance matrix",
}


def locate(model: _Given, source: _Given | None = None) -> tuple[_Given | str, _Given | str | None]:
    """The local paths of a model and its source GGUF. Arguments that are paths are unchanged.

    For a weightless artifact on the Hub, the GGUF next to it is downloaded too, unless `source` is
    given.
    """
    model_name, source_name = HubName.parse(model), HubName.parse(source)
    return (
        _download(model_name, with_source=source is None) if model_name else model,
        _download(source_name, with_source=False) if source_name else source,
    )


def _download(name: HubName, with_source: bool) -> str:
    require_extra("hub", "a model on the Hub")
    repository = _Repository(name)
    files = name.choose(repository.files, repository.place)
    path = repository.fetch(files[0])
    if name.quantization and (kind := _companion_kind(path)):
        raise UsageError(f"{files[0]} in {name.repo} is {kind}, not a model")
    if with_source:
        beside = (str(PurePosixPath(files[0]).parent / source) for source in _needed_sources(path))
        files += [file for file in beside if file in repository.files]
    for file in files[1:]:
        repository.fetch(file)
    return path


class _Repository:
    """A Hub repository. If the Hub cannot list its files, the locally cached ones are used."""

    def __init__(self, name: HubName) -> None:
        from huggingface_hub import constants, get_session, list_repo_files

        self._name, self._is_offline, self.place = name, False, name.repo
        try:
            # Where the Hub cannot be reached, the listing would retry for half a minute.
            get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self.files = list_repo_files(name.repo, revision=name.revision)
        except Exception as error:  # huggingface_hub's error types differ between versions.
            self._is_offline, cause = True, _cause(error)
            self.files = self._cached_files()
            self.place = f"the cached copy of {name.repo} ({cause})"
            if not self.files:
                raise QpackError(f"cannot get {name.repo}, which is not cached: {cause}") from error

    def _cached_files(self) -> list[str]:
        from huggingface_hub import snapshot_download

        repo, revision = self._name.repo, self._name.revision
        try:
            root = Path(
                snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
            )
        except (FileNotFoundError, ValueError):
            return []
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    def fetch(self, file: str) -> str:
        from huggingface_hub import hf_hub_download

        repo, revision = self._name.repo, self._name.revision
        try:
            return hf_hub_download(repo, file, revision=revision, local_files_only=self._is_offline)
        except Exception as error:
            raise QpackError(f"cannot download {file} from {repo}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub, and sign in with `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hub has no such repository, or it is private and needs `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    text = " ".join(str(error).split())
    return text if isinstance(error, OSError | ValueError) else f"{constants.ENDPOINT}: {text}"


def _companion_kind(path: str) -> str | None:
    """What the GGUF is, if its header shows a projector or an imatrix rather than a model.

    A damaged file gives None, so that the code that later opens it reports the error.
    """
    with suppress(FormatError), closing(InputFile(path)) as file:
        if file.head.startswith(b"GGUF"):
            header = walk_header(file)
            for (key, value), kind in _COMPANIONS.items():
                if key in header.values and preview_value(header.data[header.values[key]]) == value:
                    return kind
    return None


def _needed_sources(path: str) -> list[str]:
    with suppress(DamageError, FormatError), closing(InputFile(path)) as file:
        if file.is_artifact and (manifest := read_container(file).manifest).weightless:
            return [source.local_name for source in manifest.sources]
    return []
