"""Which tensor of a GGUF fills each parameter of a transformers model."""

import re
from collections.abc import Sequence
from typing import Any

import gguf

from ..torch.swap import expected_shape
from .header import Header

ROPE_FACTORS = "rope_freqs.weight"

_LAYER = re.compile(r"\.\d+\.")
_ARCHITECTURE_IDS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


def match_tensors(header: Header, model: Any) -> dict[str, str]:
    """Parameter names to tensor names. The file must hold just these, in the right shapes."""
    architecture, parameters = header.architecture, model.named_parameters(remove_duplicate=False)
    first_layer = gguf.get_tensor_name_map(_ARCHITECTURE_IDS[architecture.name], 1)
    names = {name: _tensor_name(first_layer, name) for name, _ in parameters}
    if model.config.tie_word_embeddings:
        names["lm_head.weight"] = "token_embd.weight"
    shapes = {tensor: expected_shape(model, name) for name, tensor in names.items()}
    if ROPE_FACTORS in header.tensors and architecture.rotary:
        shapes[ROPE_FACTORS] = (model.config.head_dim // 2,)
    if missing := [name for name in shapes if name not in header.tensors]:
        header.refuse(f"it lacks {_listed(missing)}")
    if unused := [name for name in header.tensors if name not in shapes]:
        header.refuse(f"{architecture.name!r} has no use for {_listed(unused)}")
    for name, shape in shapes.items():
        tensor = header.tensors[name]
        if tensor.shape != shape:
            header.refuse(f"{name!r} has shape {tensor.shape}, but its metadata implies {shape}")
        if not tensor.type.decodable:
            header.refuse(f"{name!r} is {tensor.type.name}, which qpack cannot decode")
    return names


def _tensor_name(first_layer: gguf.TensorNameMap, parameter: str) -> str:
    name = str(first_layer.get_name(_LAYER.sub(".0.", parameter, 1), (".weight", ".bias")))
    layer = _LAYER.search(parameter)
    return name.replace(".0.", layer[0], 1) if layer else name


def _listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(map(repr, names[:most]))}{more}"
