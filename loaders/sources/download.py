"""Turn a name on the Hub into a local path: choose the model's files, and download them."""

import posixpath
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from qpack.format_spec.artifact.container import read_container
from qpack.format_spec.base.errors import DamageError, FormatError, QpackError, UsageError, warn
from qpack.format_spec.base.file_kinds import is_artifact
from qpack.format_spec.base.input_file import InputFile
from .hub_cache import CachedRepo
from .names import SCHEME, HubName
from .repository import Cached, Online, Repository, cause_of
from .side_files import kind_of_file
from .tags import NoSuchModelError, matching, models_among, offer, refuse_safetensors, shards_of


def download(name: HubName, with_source: bool) -> str:
    """The model's path. `with_source` also gets the GGUF beside a weightless artifact."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    try:
        online = Online(name)
    except Exception as error:
        cause = cause_of(error)
        cached = Cached(name, f"the cached copy of {name.repo} ({cause})")
        if not cached.files:
            raise QpackError(f"cannot get {name.repo}, which is not cached: {cause}") from error
        path = _fetch(name, cached, with_source)
        if not isinstance(error, OfflineModeIsEnabled):
            warn(f"using the cached {path.name}, which may be out of date: {cause}")
        return str(path)
    try:
        path = _fetch(name, online, with_source)
    except NoSuchModelError as absence:
        try:
            path = _fetch(name, Cached(name, name.repo), with_source)
        except UsageError:
            raise absence from None
        warn(f"using the cached {path.name}, which {name.repo} no longer has")
    else:
        # Only now, so that a download that is cut leaves the earlier model in use.
        CachedRepo(name.repo).remember(name.revision, online.commit)
    return str(path)


def _fetch(name: HubName, repository: Repository, with_source: bool) -> Path:
    if name.file in repository.files:
        file = name.file
        path = _fetch_if_complete(file, repository)
    else:
        file, path = _choose(name, repository)
    others = shards_of(file)
    if with_source:
        folder = posixpath.dirname(file)
        others += [posixpath.join(folder, source) for source in _needed_sources(path)]
    for other in others:
        if other != file and other in repository.files:
            repository.fetch(other)
    return path


def _choose(name: HubName, repository: Repository) -> tuple[str, Path]:
    """The file that a tag or a folder means, and its local path."""
    refuse_safetensors(repository.place, repository.files)
    place = repository.place
    models = models_among(repository.files)
    if name.file:
        if not (within := [file for file in models if file.startswith(f"{name.file}/")]):
            raise NoSuchModelError(f"{place} has no file {name.file}; {offer(models)}")
        models = within
    tag = "" if name.tag == "latest" else name.tag
    wanted = f"{tag} model".lstrip()
    mistaken = None
    is_model = cache(repository.is_model)
    while len(found := matching(models, tag, is_model)) == 1:
        path = _fetch_if_complete(file := found[0], repository)
        if not (kind := kind_of_file(path)):
            return file, path
        mistaken = f"{file} in {name.repo} is no model, but {kind}"
        models.remove(file)
    if found:
        raise UsageError(
            f"{place} has {len(found)} {wanted}s, so name one by a word of its name, or as "
            f"{SCHEME}{name.repo}/FILE: {', '.join(found)}; {offer(models)}"
        )
    raise NoSuchModelError(f"{mistaken or f'{place} has no {wanted}'}; {offer(models)}")


def _fetch_if_complete(file: str, repository: Repository) -> Path:
    """Fetch `file`, unless the model that it is part of is incomplete."""
    if missing := [shard for shard in shards_of(file) if shard not in repository.files]:
        raise UsageError(f"{repository.place} lacks the shard {missing[0]}")
    return repository.fetch(file)


def _needed_sources(path: Path) -> list[str]:
    with suppress(DamageError, FormatError), closing(InputFile(path)) as file:
        if is_artifact(file) and (manifest := read_container(file).manifest).weightless:
            return [source.local_name for source in manifest.sources]
    return []
