"""A file's metadata and list of tensors, read before any weight is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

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


class UnsupportedModelError(FormatError):
    """qpack cannot run this model. The arguments are the file's path and the reason."""

    def __str__(self) -> str:
        return printable("cannot run {}: {}".format(*self.args))


@dataclass(frozen=True)
class Header:
    """The keys and tensor names are those of llama.cpp's converter, even if Ollama's wrote them."""

    path: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    # The values of the small `rope_*` tensors, which set RoPE's frequencies.
    rope_factors: Mapping[str, list[float]] = field(default_factory=dict)
    # The file's own name for each tensor that has another here.
    stored_names: Mapping[str, str] = field(default_factory=dict)
    # Why the file cannot be translated from Ollama's form, if it cannot.
    untranslatable: str = ""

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
            if name.startswith("rope_") and tensor.type.decodable and 0 < tensor.nbytes <= 1 << 22
        }
        form = translate(Metadata(store.read_gguf_header(0)), store.tensors)
        return Header(path, form, form.tensors, factors, form.stored_names, form.refusal)

    def arch_key_name(self, key: str) -> str:
        return f"{self.get('general.architecture', str)}.{key}"

    def arch_key(self, key: str, kind: Any, default: Any = ...) -> Any:
        """Like `get`, for a key that starts with the architecture's name."""
        return self.get(self.arch_key_name(key), kind, default)

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """A metadata value, checked against the type `kind`. With no default, it must be there."""
        if key not in self.metadata:
            return self.refuse(f"its metadata has no {key!r}") if default is ... else default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            self.refuse(f"its {key!r} is wrong: {error}")

    def strings(self, key: str, default: Any = ...) -> Strings:
        """Like `get`, for a long list of strings, which are not decoded."""
        stored = self._array(key)
        if isinstance(stored, Strings):
            return stored
        return Strings.of(self.get(key, list[str], default))

    def numbers(self, key: str, kind: Any, default: Any = ...) -> NDArray[Any]:
        """Like `get`, for a long list whose items are of the `kind` int or float."""
        stored = self._array(key)
        if isinstance(stored, np.ndarray) and stored.dtype.kind == np.dtype(kind).kind:
            return stored
        return np.array(self.get(key, list[kind], default)).astype(kind)

    def _array(self, key: str) -> object:
        return self.metadata.array(key) if isinstance(self.metadata, Form) else None

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedModelError(self.path, reason) from None


def _values(store: Store, tensor: Tensor) -> list[float]:
    blocks = store.read_source(tensor, range(tensor.nbytes)).reshape(1, -1)
    return [float(value) for value in decode(tensor.type, blocks).flat]
