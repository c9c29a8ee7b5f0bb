"""The models on this machine: in the Hub's cache, and in Ollama's and LM Studio's folders."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from qpack.format_spec.base.errors import QpackError, warn
from . import ollama
from .folders import lm_studio_folders, models_in
from .hub_cache import CachedRepo
from .names import HubName
from .repository import Cached
from .tags import matching, models_among, quantization_in, shards_of


@dataclass(frozen=True)
class Installed:
    """The `name` that opens a model, who downloaded it, and its `path` or else its `problem`."""

    name: str
    origin: str
    path: Path | None
    problem: str = ""


def installed_models() -> Iterator[Installed]:
    for repo in CachedRepo.every():
        yield from _of_repo(repo)
    for problem in ollama.unreadable_stores():
        warn(problem)
    for model in ollama.models():
        try:
            yield Installed(model.name, "ollama", model.gguf())
        except QpackError as error:
            yield Installed(model.name, "ollama", None, str(error))
    for folder in lm_studio_folders():
        for file in models_in(str(folder)):
            yield Installed(str(folder / file), "lm-studio", folder / file)


def _of_repo(repo: CachedRepo) -> Iterator[Installed]:
    """Its models, with those of other branches and tags where they are other files."""
    seen: set[Path] = set()
    for revision in (None, *sorted(repo.refs().keys() - {"main"})):
        cached = Cached(HubName(repo.repo, revision), repo.repo)
        models = list(filter(cached.is_model, models_among(cached.files)))
        for file in models:
            held = [shard for shard in shards_of(file) if shard in cached.files]
            if held and (path := cached.fetch(held[0])).resolve() not in seen:
                seen.add(path.resolve())
                name = HubName(repo.repo, revision, tag=quantization_in(file))
                if not name.tag or matching(models, name.tag, cached.is_model) != [file]:
                    name = replace(name, tag="", file=file)
                yield Installed(str(name), "hub", path)
    kept = models_among(repo.files(None))
    for file in models_among(repo.lost_files()):
        if file not in kept:
            name = HubName(repo.repo, file=file)
            yield Installed(str(name), "hub", None, "its blob is missing from the cache")
