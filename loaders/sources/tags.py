"""Choose among a repository's or a folder's files by a tag: any word of a file's name."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from posixpath import basename

from qpack.format_spec.base.errors import UsageError
from .side_files import ADAPTER, is_named_as_side_file, may_be_side_file

# What a name with no tag means, in llama.cpp's order.
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")

_SUFFIXES = (".gguf", ".qpack")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=[^/]*$)")
_QUANTIZATION = (
    r"(?:[IT]?Q\d(?:_(?:\d|NL|X*[A-Z]))*|BF16|FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_QUANTIZATIONS = re.compile(rf"(?<![A-Z0-9])(?:UD-)?{_QUANTIZATION}")
# A quantization is one word, so that Q4_K is no word of a Q4_K_M file.
_WORDS = re.compile(rf"{_QUANTIZATION}|[^\W_]+")


class NoSuchModelError(UsageError):
    """A repository or a folder does not hold the model that was named."""


def shards_of(file: str) -> list[str]:
    """All the files of the model that `file` is part of, in order."""
    if not (count := _shard_count(file)):
        return [file]
    return [_SHARD.sub(f"-{index + 1:05}-of-{count:05}", file) for index in range(count)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each GGUF or artifact whose name leaves open that it is a model."""
    firsts = {
        _SHARD.sub(r"-00001-of-\1", file) if _shard_count(file) else file
        for file in files
        if file.lower().endswith(_SUFFIXES)
    }
    return sorted(f for f in firsts if not is_named_as_side_file(_stem(f), quantization_in(f)))


def quantization_in(file: str) -> str:
    """The last quantization in a file's path, such as UD-Q4_K_XL, or "" if it has none."""
    found: list[str] = _QUANTIZATIONS.findall(file.upper())
    return found[-1] if found else ""


def matching(models: Collection[str], tag: str, is_model: Callable[[str], bool]) -> list[str]:
    """The models that fit `tag` best, or that fit the default if it is "". Several are a tie.

    `is_model` reads a file's header. It is asked only where the names leave a doubt.
    """
    for candidates in _by_fit(models, tag):
        usual = [file for file in candidates if not may_be_side_file(file)]
        if len(found := _plainest(usual)) == 1:
            return found
        for group in (usual, [file for file in candidates if file not in usual]):
            if found := _plainest(list(filter(is_model, group))):
                return found
    return []


def offer(models: Collection[str]) -> str:
    """The end of an error message, which says what tags there are."""
    likely = [file for file in models if not may_be_side_file(file)] or models
    names = sorted({quantization_in(file) or file for file in likely})
    return f"it has {', '.join(names)}" if names else "it has no GGUF or artifact of a model"


def refuse_safetensors(place: str, files: Collection[str]) -> None:
    """Raise if a repository or a folder holds a model only in transformers' format."""
    if "adapter_config.json" in files and "config.json" not in files:
        raise NoSuchModelError(f"{place} holds {ADAPTER}")
    if any(file.lower().endswith(".safetensors") for file in files) and not models_among(files):
        raise NoSuchModelError(
            f"{place} holds safetensors, and qpack reads GGUF; name a GGUF of this model (on the "
            "Hub, see its Quantizations), or make one with llama.cpp's convert_hf_to_gguf.py"
        )


def _by_fit(models: Collection[str], tag: str) -> Iterator[list[str]]:
    """Groups of models, from those that fit the tag best to those that fit it least."""
    wanted = [tag.upper()] if tag else DEFAULT_TAGS
    for spelling in (prefix + name for name in wanted for prefix in ("", "UD-")):
        yield [file for file in models if quantization_in(file) == spelling]
    if not tag:
        yield list(models)
        return
    yield [file for file in models if basename(file).upper() == tag.upper()]
    yield [file for file in models if _words(tag) in _words(_stem(file))]


def _plainest(files: list[str]) -> list[str]:
    """Prefer GGUF to an artifact, one file to its shards, and m-Q4_0 to m-Q4_0-pure."""
    files = [file for file in files if not file.endswith(".qpack")] or files
    stems = {_stem(file): file for file in sorted(files, key=len, reverse=True)}

    def is_variant(stem: str) -> bool:
        plainer = (other for other in stems if stem.startswith(f"{other}-"))
        return quantization_in(stem) in map(quantization_in, plainer)

    return sorted(file for stem, file in stems.items() if not is_variant(stem))


def _shard_count(file: str) -> int:
    match = _SHARD.search(file)
    return int(match[1]) if match and not file.endswith(".qpack") else 0


def _stem(file: str) -> str:
    return _SHARD.sub("", file.rpartition(".")[0])


def _words(text: str) -> str:
    return f" {' '.join(_WORDS.findall(text.upper()))} "
