"""Reads a PEFT adapter's folder, without torch."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors

from qpack.format_spec.base.errors import os_errors
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.layouts.ggml_types import decode, decode_rows, type_by_name
from qpack.format_spec.store import Store
from qpack.loaders.operators.base import Floats
from .adapter import EMBEDDING, OUTPUT, Adapter, AdapterError, BaseModel, Piece, joined
from .peft_config import CONFIG_NAME, read_config
from .peft_modules import ModuleMap, text_model_name

WEIGHTS_NAME = "adapter_model.safetensors"
_DTYPES = ("F64", "F32", "F16", "BF16")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<letter>[AB])\.weight|embedding_(?P<own>[AB]))")
_PREFIX = "base_model.model."
# bfloat16 and Q8_0 round a row by less than this.
_LEAST_TOLERANCE = 0.03


def read_peft_adapter(path: str, weights: Path, base: BaseModel, source: StrPath | None) -> Adapter:
    """`weights` lies beside the configuration. `source` is that of the model's file."""
    config = read_config(path, weights.with_name(CONFIG_NAME))
    modules: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, values in _read_tensors(path, weights).items():
        if found := _FACTOR.fullmatch(name):
            modules[found["module"]][found["letter"] or found["own"]] = values
        else:
            _require_unchanged(path, name, values, base, source)
    module_map = ModuleMap(path, config, base)
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for module, pair in modules.items():
        for letter in "AB":
            if letter not in pair:
                raise AdapterError(path, f"it lacks lora_{letter} of {module!r}")
        for tensor, piece in module_map.pieces(module, pair["A"], pair["B"]):
            pieces[tensor].append(piece)
    if config.ensure_weight_tying and base.is_tied and (EMBEDDING in pieces) != (OUTPUT in pieces):
        raise AdapterError(path, "it has only one of the two ends that 'ensure_weight_tying' ties")
    factors = {tensor: joined(base.shapes[tensor], own) for tensor, own in pieces.items()}
    return base.adapter(path, factors)


def _read_tensors(path: str, weights: Path) -> dict[str, Floats]:
    if not weights.exists() and weights.with_suffix(".bin").exists():
        raise AdapterError(
            path, f"its {weights.stem}.bin is a pickle; have PEFT save it as safetensors"
        )
    with os_errors(f"read {weights}"):
        content = weights.read_bytes()
    try:
        stored = dict(safetensors.deserialize(content))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise AdapterError(path, f"its {weights.name} is damaged: {error}") from None
    tensors = {}
    # In one order, so that the ranks are always summed alike.
    for name, tensor in sorted(stored.items()):
        if tensor["dtype"] not in _DTYPES:
            raise AdapterError(path, f"its {name!r} is {tensor['dtype']}, which qpack cannot read")
        values = decode(type_by_name(tensor["dtype"]), np.frombuffer(tensor["data"], np.uint8))
        tensors[name.removeprefix(_PREFIX)] = values.reshape(tensor["shape"])
    return tensors


def _require_unchanged(
    path: str, name: str, values: Floats, base: BaseModel, source: StrPath | None
) -> None:
    """If an adapter targets the embedding or the output layer, PEFT saves a copy of both."""
    if name.endswith("bias"):
        raise AdapterError(path, f"it has trained biases, such as {name!r}")
    place = base.sources.get(text_model_name(name))
    if place is None or place.tensors not in ((EMBEDDING,), (OUTPUT,)):
        raise AdapterError(path, f"its {name!r} is no LoRA matrix, but a whole tensor")
    tensor = base.header.tensors[place.tensors[0]]
    if values.shape != tensor.shape:
        raise AdapterError(
            path,
            f"its {name!r} has shape {values.shape}, and the model's {tensor.shape}; a "
            "vocabulary cannot be resized",
        )
    with Store(base.header.path, source) as store:
        store.open_sources()
        stored = store.tensor(base.header.stored_names.get(place.tensors[0], place.tensors[0]))
        blocks = store.read_source(stored, range(stored.nbytes)).reshape(len(values), -1)
    # The model's own copy is quantized. Each bit halves that error, which stays well under this.
    bits = 8 * tensor.nbytes / values.size
    tolerance = max(2 ** (3 - bits), _LEAST_TOLERANCE)
    lengths = np.linalg.norm(values, axis=1)
    limits = tolerance * np.maximum(lengths, lengths.mean())
    for first, rows in decode_rows(tensor.type, blocks):
        some = slice(first, first + len(rows))
        if not (np.linalg.norm(values[some] - rows, axis=1) <= limits[some]).all():
            raise AdapterError(path, f"its {name!r} differs from the model's, and would replace it")
