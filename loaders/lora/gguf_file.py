"""Reads an adapter in llama.cpp's format, whose tensors have the model's names and order."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qpack.format_spec.gguf.metadata import Metadata
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.store import Store
from qpack.loaders.operators.base import Floats
from qpack.loaders.sources.side_files import declared_kind
from .adapter import EMBEDDING, Adapter, AdapterError, BaseModel, Factors

_ALPHA = "adapter.lora.alpha"
_KNOWN_KEYS = ("adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_ENDINGS = ("lora_a", "lora_b")


def read_gguf_adapter(file: Path, base: BaseModel) -> Adapter:
    path = str(file)
    with Store(file) as store:
        metadata = Metadata(store.read_gguf_header(0))
        _check_metadata(path, metadata, base)
        alpha = metadata.get(_ALPHA, 0)
        if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise AdapterError(path, f"its {_ALPHA!r} is {alpha!r}, which is no finite number")
        store.open_sources()
        factors = {}
        for name in _adapted_names(path, store, base):
            a, b = (_values(path, store, f"{name}.{ending}") for ending in _ENDINGS)
            factors[name] = _factors(path, name, a, b, alpha, base)
    return base.adapter(path, factors)


def _check_metadata(path: str, metadata: Mapping[str, object], base: BaseModel) -> None:
    if metadata.get("general.type") != "adapter":
        kind = "an adapter without 'general.type'" if "adapter.type" in metadata else None
        kind = kind or declared_kind(metadata) or "a model"
        raise AdapterError(path, f"it is no LoRA adapter that llama.cpp reads, but {kind}")
    if (kind_key := metadata.get("adapter.type")) != "lora":
        raise AdapterError(path, f"its 'adapter.type' is {kind_key!r}, and not 'lora'")
    own = metadata.get("general.architecture")
    wanted = base.header.get("general.architecture", str)
    if own != wanted:
        raise AdapterError(path, f"it is for the architecture {own!r}, and the model is {wanted!r}")
    for key in metadata:
        if key.startswith("adapter.alora."):
            raise AdapterError(path, f"it is an aLoRA, which applies only after its {key!r}")
        if key.startswith("adapter.") and key not in _KNOWN_KEYS and metadata[key] is not False:
            raise AdapterError(path, f"qpack does not know what its {key!r} changes")


def _adapted_names(path: str, store: Store, base: BaseModel) -> list[str]:
    names = []
    for tensor in store.tensors:
        name, _, ending = tensor.rpartition(".")
        if ending not in _ENDINGS:
            raise AdapterError(path, f"its {tensor!r} is no LoRA matrix, but a whole tensor")
        # llama.cpp has a format only for the token embedding's factors, of all tables'.
        if name not in base.shapes or (name in base.tables and name != EMBEDDING):
            raise AdapterError(
                path, f"the model has no place for its {tensor!r}; is it for another model?"
            )
        names.append(name)
    return list(dict.fromkeys(names))


def _values(path: str, store: Store, name: str) -> Floats:
    """With an axis for experts."""
    if name not in store.tensors:
        raise AdapterError(path, f"it lacks {name!r}")
    tensor = store.tensor(name)
    if not tensor.type.decodable:
        raise AdapterError(path, f"its {name!r} is {tensor.type.name}, which qpack cannot decode")
    if not tensor.nbytes:
        raise AdapterError(path, f"its {name!r} is empty")
    values = decode(tensor.type, store.read_source(tensor, range(tensor.nbytes)))
    return values.reshape(-1, *(1, *tensor.shape)[-2:])


def _factors(path: str, name: str, a: Floats, b: Floats, alpha: float, base: BaseModel) -> Factors:
    experts, rows, cols = base.shapes[name]
    rank = b.shape[-1]
    wanted = [(rank, cols), (rows, rank)]
    if name == EMBEDDING:
        wanted = [(rows, rank), (cols, rank)]
    for ending, values, shape in zip(_ENDINGS, (a, b), wanted, strict=True):
        # ggml broadcasts, so all the heads of latent attention may share one factor.
        is_shared = len(values) == 1 and name.endswith(("attn_k_b.weight", "attn_v_b.weight"))
        if values.shape[1:] != shape or not (len(values) == experts or is_shared):
            found = values.shape if len(values) > 1 else values.shape[1:]
            needed = (experts, *shape) if experts > 1 else shape
            raise AdapterError(
                path,
                f"its '{name}.{ending}' has shape {found}, where the model needs {needed}; "
                "is it for another model?",
            )
    if name == EMBEDDING:
        a, b = b.mT, a
    # As in llama.cpp, an adapter without an alpha is not scaled.
    scale = alpha / rank if alpha else 1.0
    return Factors(
        np.broadcast_to(a, (experts, rank, cols)), np.broadcast_to(b * scale, (experts, rows, rank))
    )
