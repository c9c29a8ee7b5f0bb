"""A file's metadata and list of tensors, read before any weight is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import EllipsisType, GenericAlias
from typing import Any, NoReturn, TypeVar, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.base.errors import FormatError, printable
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.gguf.metadata import Metadata
from qpack.format_spec.gguf.strings import Strings
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.store import Store
from .ollama_forms import Form, translate

Value = TypeVar("Value")

_MOST_ROPE_FACTOR_BYTES = 1 << 22


class UnsupportedModelError(FormatError):
    """qpack cannot run this model. The arguments are the file's path and the reason."""

    def __str__(self) -> str:
        path, reason = self.args
        return printable(f"cannot run {path}: {reason}")


@dataclass(frozen=True)
class Header:
    """The keys and tensor names are those of llama.cpp's converter, even if Ollama's wrote them."""

    path: str
    # A file may hold a value of any type under any key. `get` checks it.
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    # The values of the small `rope_*` tensors, which set RoPE's frequencies.
    rope_factors: Mapping[str, list[float]] = field(default_factory=dict)
    # The file's own name for each tensor that has another here.
    stored_names: Mapping[str, str] = field(default_factory=dict)
    # Why the file cannot be translated from Ollama's form, if it cannot.
    untranslatable: str = ""
    # Those of Ollama's tensors that the translation leaves out.
    hidden_tensors: tuple[str, ...] = ()

    @staticmethod
    def read(path: StrPath, source: StrPath | None) -> "Header":
        with Store(path, source) as store:
            return Header.of(store, os.fsdecode(path))

    @staticmethod
    def of(store: Store, path: str) -> "Header":
        store.open_sources()
        factors = {
            name: _values(store, tensor)
            for name, tensor in store.tensors.items()
            if name.startswith("rope_")
            and tensor.type.decodable
            and 0 < tensor.nbytes <= _MOST_ROPE_FACTOR_BYTES
        }
        form = translate(Metadata(store.read_gguf_header(0)), store.tensors)
        shown = {form.stored_names.get(name, name) for name in form.tensors}
        hidden = tuple(name for name in store.tensors if name not in shown)
        return Header(path, form, form.tensors, factors, form.stored_names, form.refusal, hidden)

    def arch_key_name(self, key: str) -> str:
        return f"{self.get('general.architecture', str)}.{key}"

    @overload
    def get(self, key: str, kind: type[Value], default: None) -> Value | None: ...
    @overload
    def get(self, key: str, kind: type[Value], default: Value | EllipsisType = ...) -> Value: ...
    @overload
    def get(self, key: str, kind: object, default: object = ...) -> Any: ...

    def get(self, key: str, kind: object, default: object = ...) -> Any:
        """A metadata value, checked against the type `kind`. With no default, it must be there.

        `kind` may also be a union, or be annotated with limits, which mypy cannot follow.
        """
        if key not in self.metadata:
            if default is ...:
                self.refuse(f"its metadata has no {key!r}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            self.refuse(f"its {key!r} is wrong: {error}")

    def strings(self, key: str, default: list[str] | EllipsisType = ...) -> Strings:
        """Like `get`, for a long list of strings, which are not decoded."""
        stored = self._array(key)
        if isinstance(stored, Strings):
            return stored
        return Strings.of(self.get(key, list[str], default))

    def numbers(
        self, key: str, kind: type[float], default: list[float] | EllipsisType = ...
    ) -> NDArray[Any]:
        """Like `get`, for a long list whose items are of the `kind` int or float."""
        stored = self._array(key)
        if isinstance(stored, np.ndarray) and stored.dtype.kind == np.dtype(kind).kind:
            return stored
        return np.array(self.get(key, GenericAlias(list, kind), default)).astype(kind)

    def _array(self, key: str) -> object:
        return self.metadata.array(key) if isinstance(self.metadata, Form) else None

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedModelError(self.path, reason) from None


def _values(store: Store, tensor: Tensor) -> list[float]:
    blocks = store.read_source(tensor, range(tensor.nbytes)).reshape(1, -1)
    return [float(value) for value in decode(tensor.type, blocks).flat]
