"""Find models in Ollama's store, where a manifest for each name points to blobs named by hash."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import platformdirs

from qpack.format_spec.base.errors import FormatError, QpackError, UsageError, os_errors
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.text_file import read_text
from .folders import files_in

SCHEME = "ollama://"
# Where a user's own Ollama keeps its store, then the install script's service, then packages.
_USUAL_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/lib/ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/snap/ollama/common/models",
)
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")
_LIBRARY_HOSTS = ("registry.ollama.ai", "ollama.com")
_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?:(?:(\w[\w.:-]*)/)?({_PART})/)?({_PART})(?::({_PART}))?", re.ASCII)
_Digest = Annotated[str, msgspec.Meta(pattern=r"\A(sha256[:-][0-9a-fA-F]{64})?\Z")]
_Value = TypeVar("_Value")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: _Digest


class _Manifest(msgspec.Struct):
    """A model's layers; or a list of `manifests`, one for each runner; or one's `digest` there."""

    layers: list[_Layer] | None = None
    manifests: list["_Manifest"] = []
    digest: _Digest = ""
    runner: str = ""


class _Parameters(msgspec.Struct):
    """Those that are not for the sampler. A count that is not above 0 stands for no limit."""

    stop: list[str] | None = None
    num_predict: int | None = None
    num_ctx: int | None = None


class _Message(msgspec.Struct):
    role: str
    content: str = ""


@dataclass(frozen=True)
class Modelfile:
    """A model's SYSTEM, MESSAGE and PARAMETER lines. One that is not Ollama's has none."""

    name: str = ""
    system: str = ""
    messages: Sequence[Mapping[str, str]] = ()
    parameters: Mapping[str, object] = field(default_factory=dict)
    stops: Sequence[str] = ()
    max_new_tokens: int | None = None
    context: int | None = None


@dataclass(frozen=True)
class OllamaModel:
    """A model in a store. `name` is as `ollama list` shows it."""

    name: str
    store: Path
    manifest: Path

    def gguf(self) -> Path:
        """The blob with the weights."""
        layers = self._layers(self._read(self.manifest))
        if not (blobs := self._blobs(layers, "model")):
            raise FormatError(
                f"Ollama's {self.name} has no GGUF: it runs in the cloud, or from safetensors"
            )
        if blobs[1:]:
            raise FormatError(
                f"Ollama's {self.name} is in {len(blobs)} blobs, whose names do not lead to each "
                "other; name the original shards"
            )
        if adapters := self._blobs(layers, "adapter"):
            raise FormatError(
                f"Ollama's {self.name} adds a LoRA adapter, so name its parts: "
                f"{blobs[0]} --lora {adapters[0]}"
            )
        with os_errors(f"read {blobs[0]}"), suppress(FileNotFoundError):
            blobs[0].stat()
            return blobs[0]
        raise FormatError(f"Ollama's {self.name} lacks its blob {blobs[0]}; {self._repair}")

    def modelfile(self) -> Modelfile:
        layers = self._layers(self._read(self.manifest))
        params = self._text(layers, "params") or "{}"
        limits = self._decode("parameters", params, _Parameters)
        messages = self._decode("messages", self._text(layers, "messages") or "[]", list[_Message])
        return Modelfile(
            name=f"Ollama's {self.name}",
            system=self._text(layers, "system"),
            messages=msgspec.to_builtins(messages),
            parameters=self._decode("parameters", params, dict[str, object]),
            stops=[stop for stop in limits.stop or () if stop],
            max_new_tokens=_limit(limits.num_predict),
            context=_limit(limits.num_ctx),
        )

    def _text(self, layers: Sequence[_Layer], kind: str) -> str:
        if not (blobs := self._blobs(layers, kind)):
            return ""
        try:
            return "".join(read_text(blobs[-1]))
        except QpackError as error:
            raise FormatError(
                f"Ollama's {self.name} has a bad {kind} blob ({error}); {self._repair}"
            ) from None

    def _decode(self, what: str, text: str, kind: type[_Value]) -> _Value:
        try:
            return msgspec.json.decode(text, type=kind)
        except (RecursionError, msgspec.DecodeError) as error:
            raise FormatError(
                f"Ollama's {self.name} has damaged {what} ({error}); {self._repair}"
            ) from None

    @property
    def _repair(self) -> str:
        return f"run `ollama pull {self.name}`"

    def _layers(self, manifest: _Manifest) -> Sequence[_Layer]:
        """Of a list, the first GGUF variant that was pulled, preferring that for llama.cpp."""
        for variant in sorted(manifest.manifests, key=lambda variant: variant.runner != "llamacpp"):
            if (
                not variant.layers
                and variant.digest
                and os.path.exists(blob := self._blob(variant.digest))
            ):
                variant = self._read(blob)
            if any(map(os.path.exists, self._blobs(variant.layers or (), "model"))):
                return variant.layers or ()
        return manifest.layers or ()

    def _read(self, path: Path) -> _Manifest:
        with os_errors(f"read Ollama's manifest {path}"):
            data = path.read_bytes()
        try:
            return msgspec.json.decode(data, type=_Manifest)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise FormatError(
                f"Ollama's manifest {path} is damaged ({error}); {self._repair}"
            ) from None

    def _blobs(self, layers: Sequence[_Layer], kind: str) -> list[Path]:
        wanted = f"application/vnd.ollama.image.{kind}"
        return [self._blob(layer.digest) for layer in layers if layer.media_type == wanted]

    def _blob(self, digest: str) -> Path:
        return self.store / "blobs" / digest.replace(":", "-")


def stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    folders = [*_stores_of_the_app(), *([chosen] if chosen else _USUAL_STORES)]
    return list(dict.fromkeys(Path(os.path.expanduser(folder)) for folder in folders))


def _stores_of_the_app() -> list[str]:
    """The "Model location" of Ollama's app for Windows and macOS, which only its database has."""
    with suppress(RuntimeError):  # The user has no home folder.
        database = platformdirs.user_data_path("Ollama", appauthor=False) / "db.sqlite"
        if os.path.isfile(database):
            import sqlite3

            address = f"{database.as_uri()}?mode=ro"
            with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as connection:
                rows = connection.execute("SELECT models FROM settings")
                return [folder for (folder,) in rows if folder and isinstance(folder, str)]
    return []


def models(within: Sequence[Path] | None = None) -> list[OllamaModel]:
    """Every model in these stores, or in this machine's. Of two with one name, the first counts."""
    found: dict[str, OllamaModel] = {}
    for store in stores() if within is None else within:
        for model in _models_of(store):
            found.setdefault(model.name.lower(), model)
    return [found[name] for name in sorted(found)]


def find(name: str) -> OllamaModel | None:
    """The model that Ollama knows by this name, in any case. No tag means `latest`."""
    if not (match := _NAME.fullmatch(name.removeprefix(SCHEME))):
        return None
    wanted = _short_name(*match.groups()).lower()
    return next((model for model in models() if model.name.lower() == wanted), None)


def refuse_if_meant(name: str) -> None:
    """Raise if this name, which no store has, is more likely one of Ollama's than a path."""
    bare = name.removeprefix(SCHEME)
    is_explicit = name.startswith(SCHEME)
    if not (match := _NAME.fullmatch(bare)):
        if is_explicit:
            raise UsageError(f"{name} is not {SCHEME}name:tag")
        return
    untagged = _short_name(*match.groups()).lower().rpartition(":")[0]
    others = [model.name for model in models() if model.name.lower().startswith(f"{untagged}:")]
    is_tagged = match[4] and not match[2] and not name.endswith((".gguf", ".qpack"))
    if not (is_explicit or is_tagged or others):
        return
    readable = [str(store) for store in stores() if any(_models_of(store))]
    searched = f"in {', '.join(readable)}" if readable else "on this machine (see OLLAMA_MODELS)"
    causes = [
        f"Ollama has no {bare} {searched}",
        *([f"it has {', '.join(others)}"] if others else []),
        *unreadable_stores(),
        f"`ollama pull {bare}` gets it",
    ]
    no_file = "" if is_explicit else "there is no such file, and "
    raise UsageError(f"cannot read {name}: {no_file}{'; '.join(causes)}")


def unreadable_stores() -> Iterator[str]:
    """A sentence for each store that this user may not read, as a service's often is."""
    for store in stores():
        try:
            os.scandir(store).close()
        except PermissionError:
            yield f"this user may not read Ollama's store {store} (join the group ollama)"
        except OSError:
            pass


def file_stem(name: object, blob: StrPath) -> str | None:
    """A name for files made from `blob`, which the user called `name`, if it is one of Ollama's."""
    if not isinstance(blob, str | os.PathLike) or Path(os.fsdecode(blob)).parent.name != "blobs":
        return None
    path = Path(os.fsdecode(blob))
    typed = find(name) if isinstance(name, str) else None
    for model in [typed] if typed else models([path.parent.parent]):
        with suppress(QpackError):
            if model.gguf().name == path.name:
                return model.name.rpartition("/")[2].removesuffix(":latest").replace(":", "-")
    return None


def _limit(count: int | None) -> int | None:
    return count if count is not None and count > 0 else None


def _models_of(store: Path) -> Iterator[OllamaModel]:
    for folder in _MANIFEST_FOLDERS:
        for file in sorted(files_in(store / folder)):
            # Ollama skips a link that leads nowhere, in favour of the older folder's manifest.
            if len(parts := file.split("/")) == 4 and os.path.isfile(store / folder / file):
                name = _short_name(parts[0].replace("%3A", ":"), *parts[1:])
                yield OllamaModel(name, store, store / folder / file)


def _short_name(host: str | None, namespace: str | None, model: str, tag: str | None) -> str:
    name = f"{model}:{tag or 'latest'}"
    if host and host.lower() not in _LIBRARY_HOSTS:
        return f"{'hf.co' if host.lower() == 'huggingface.co' else host}/{namespace}/{name}"
    return name if (namespace or "library").lower() == "library" else f"{namespace}/{name}"
