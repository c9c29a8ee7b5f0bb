"""Tell a model from the GGUFs published beside it: projectors, importance matrices and drafts.

A file's name only raises the suspicion, since a model's own may say how it was made or what it
holds. Its header decides.
"""

import re
from collections.abc import Mapping
from contextlib import closing, suppress
from posixpath import basename
from typing import Any

from qpack.format_spec.base.errors import FormatError, QpackError
from qpack.format_spec.base.file_kinds import head_of
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.gguf.header import GgufHeader, walk_header
from qpack.format_spec.gguf.metadata import Metadata

ADAPTER = "a LoRA adapter, which only changes another model: name that, and give this to --lora"
_IMATRIX = "an importance matrix, which only guides a quantizer"
_PROJECTOR = "a multimodal projector, which only encodes images or sound for another model"
_DRAFT = "a draft for speculative decoding, which only runs beside another model"

_GENERAL_TYPES = {"adapter": ADAPTER, "imatrix": _IMATRIX, "mmproj": _PROJECTOR}
_ARCHITECTURES = {
    "clip": _PROJECTOR,
    "controlvector": "a control vector, which only steers another model",
    **dict.fromkeys(("dflash", "dspark", "eagle3", "gemma4-assistant", "gemma4_assistant"), _DRAFT),
}
# Keys that identify older files, which have no `general.type`.
_KEYS = {"adapter.type": ADAPTER, "imatrix.chunk_count": _IMATRIX}

_SUSPECT = re.compile(
    r"(?<![a-z0-9])(?:mmproj|projector|imatrix|mtp|dflash|dspark|eagle\d?|draft|lora)(?![a-z0-9])",
    re.IGNORECASE,
)


def may_be_side_file(file: str) -> bool:
    return bool(_SUSPECT.search(file))


def is_named_as_side_file(stem: str, quantization: str) -> bool:
    """Whether a name settles it. A model that says "imatrix" also says how it is quantized."""
    name = basename(stem).lower()
    is_quantized = "Q" in quantization or "FP4" in quantization
    return name.startswith("mmproj") or (name.endswith("imatrix") and not is_quantized)


def declared_kind(metadata: Mapping[str, Any]) -> str | None:
    """What a file is, if its metadata says that it is no model."""
    kinds = [
        _GENERAL_TYPES.get(str(metadata.get("general.type"))),
        _ARCHITECTURES.get(str(metadata.get("general.architecture"))),
        *(kind for key, kind in _KEYS.items() if key in metadata),
    ]
    return next(filter(None, kinds), None)


def kind_of_file(path: StrPath) -> str | None:
    """What a GGUF is, if it is no model. Damage gives None, and is reported when it is opened."""
    with suppress(QpackError), closing(InputFile(path)) as file:
        if head_of(file).startswith(b"GGUF"):
            return _kind(walk_header(file))
    return None


def kind_of_start(start: bytes) -> str | None:
    """The same, from a file's first bytes."""
    with suppress(FormatError):
        if start.startswith(b"GGUF"):
            return _kind(walk_header(start))
    return None


def _kind(header: GgufHeader) -> str | None:
    metadata = Metadata(bytes(header.data))
    names = [tensor.name for tensor in header.tensors]
    has_mtp = any(".nextn." in name for name in names)
    has_first_layer = any(name.startswith("blk.0.") and ".nextn." not in name for name in names)
    is_only_mtp = has_mtp and not has_first_layer and metadata.get("split.count", 0) in (0, 1)
    return declared_kind(metadata) or (_DRAFT if is_only_mtp else None)
