"""Which tensor of a GGUF fills each parameter of a transformers model."""

import re
from typing import Any

import gguf

from ..torch.swap import expected_shape
from .header import Header
from .inventory import ARCHITECTURE_IDS, require_tensors
from .inventory import ROPE_FACTORS as ROPE_FACTORS

_LAYER = re.compile(r"\.\d+\.")


def match_tensors(header: Header, model: Any) -> dict[str, str]:
    """Parameter names to tensor names. The file must hold just these, in the right shapes."""
    architecture, parameters = header.architecture, model.named_parameters(remove_duplicate=False)
    first_layer = gguf.get_tensor_name_map(ARCHITECTURE_IDS[architecture.name], 1)
    names = {name: _tensor_name(first_layer, name) for name, _ in parameters}
    if model.config.tie_word_embeddings:
        names["lm_head.weight"] = "token_embd.weight"
    shapes = {tensor: expected_shape(model, name) for name, tensor in names.items()}
    if ROPE_FACTORS in header.tensors and architecture.rotary:
        shapes[ROPE_FACTORS] = (model.config.head_dim // 2,)
    require_tensors(header, shapes)
    return names


def _tensor_name(first_layer: gguf.TensorNameMap, parameter: str) -> str:
    name = str(first_layer.get_name(_LAYER.sub(".0.", parameter, 1), (".weight", ".bias")))
    layer = _LAYER.search(parameter)
    return name.replace(".0.", layer[0], 1) if layer else name
