"""Parse a Hub name, such as org/repo:Q4_K_M, and choose the repository's files that it means."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from qpack.format_spec.base.errors import UsageError

_SCHEME = "hf://"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.%-]+))?"
# A quantization has no dot, so that models/llama:8b.gguf is a path.
_BY_QUANTIZATION = re.compile(rf"{_REPO}:(?P<quantization>[\w-]+)", re.ASCII)
_BY_FILE = re.compile(rf"{_REPO}(?:/(?P<file>.*))?", re.ASCII)

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=[^/]*$)")
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_(?:\d|K|NL|X*[SML]))*|BF16|FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# Files that are not models, but often have the same quantization in their names: multimodal
# projectors, importance matrices and MTP layers.
_COMPANION = re.compile(r"mmproj|projector|imatrix|^mtp-", re.IGNORECASE)


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    quantization: str = ""
    file: str = ""

    @staticmethod
    def parse(name: object) -> "HubName | None":
        """Parse a Hub name. Returns None for anything that may be a local path, even if absent."""
        if not isinstance(name, str):
            return None
        if name.startswith(_SCHEME):
            rest = name.removeprefix(_SCHEME)
            if not (match := _BY_QUANTIZATION.fullmatch(rest) or _BY_FILE.fullmatch(rest)):
                raise UsageError(f"{name} is not hf://org/repo/file or hf://org/repo:Q4_K_M")
        elif not (match := _BY_QUANTIZATION.fullmatch(name)) or os.path.lexists(name):
            return None
        elif os.path.lexists(folder := name.partition("/")[0]):
            raise UsageError(
                f"cannot read {name}: there is no such file in {folder}/; "
                f"for the model on the Hub, write {_SCHEME}{name}"
            )
        parts = {key: value or "" for key, value in match.groupdict().items()}
        revision = parts.pop("revision").replace("%2F", "/") or None
        return HubName(revision=revision, **parts)

    def choose(self, files: Sequence[str], place: str) -> list[str]:
        """The model's files, starting with the one to open. `place` names the repo in errors."""
        models = _models(files)
        if self.file in files:
            chosen = [self.file]
        elif self.file:
            raise UsageError(f"{place} has no file {self.file}; {_offer(models)}")
        elif not self.quantization:
            raise UsageError(f"name one of the models in {place}; {_offer(models)}")
        elif not (chosen := _of_quantization(models, self.quantization.upper())):
            raise UsageError(f"{place} has no {self.quantization} model; {_offer(models)}")
        elif chosen[1:]:
            raise UsageError(
                f"{place} has {len(chosen)} {self.quantization} models, so name one as "
                f"{_SCHEME}{self.repo}/FILE: {', '.join(chosen)}; {_offer(models)}"
            )
        shards = _shards(chosen[0])
        if missing := [shard for shard in shards if shard not in files]:
            raise UsageError(f"{place} lacks the shard {missing[0]}")
        return list(dict.fromkeys([*chosen, *shards]))


def _shards(file: str) -> list[str]:
    if not (match := _SHARD.search(file)) or file.endswith(".qpack"):
        return [file]
    count = int(match[1])
    return [_SHARD.sub(f"-{index + 1:05}-of-{count:05}", file) for index in range(count)]


def _models(files: Sequence[str]) -> dict[str, str]:
    """Map each model's first file to the quantization in its path, or to "" if it has none."""
    models = {}
    for file in sorted(files):
        path = PurePosixPath(file)
        if path.suffix.lower() in (".gguf", ".qpack") and not _COMPANION.search(path.name):
            found = _QUANTIZATION.findall(file.upper())
            models[next(iter(_shards(file)), file)] = found[-1] if found else ""
    return models


def _of_quantization(models: dict[str, str], wanted: str) -> list[str]:
    """The files of one quantization. Prefers an exact name to Unsloth's UD-, and GGUF to .qpack."""
    for spelling in (wanted, f"UD-{wanted}"):
        if found := [file for file, has in models.items() if has == spelling]:
            return [file for file in found if not file.endswith(".qpack")] or found
    return []


def _offer(models: dict[str, str]) -> str:
    names = sorted({quantization or file for file, quantization in models.items()})
    return f"it has {', '.join(names)}" if names else "it has no GGUF or artifact of a model"
