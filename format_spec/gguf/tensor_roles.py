"""How a model uses a tensor, going by the names that GGUF gives them."""

import re
from collections.abc import Container

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.artifact.transforms import has_short_rows

# Gemma's per-layer embeddings, and Qwen4's table of n-grams.
_LARGE_TABLES = {"per_layer_token_embd.weight"}
_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def is_only_looked_up(name: str, names: Container[str]) -> bool:
    """Whether the tensor is an embedding that is not also used as a tied output layer."""
    is_tied_head = name == "token_embd.weight" and "output.weight" not in names
    return name.endswith("_embd.weight") and not is_tied_head


def is_large_table(tensor: Tensor) -> bool:
    """Whether a token needs so few of its rows that they are best read from the file."""
    is_matrix = len(tensor.shape) == 2 and tensor.nbytes > 0
    return tensor.name in _LARGE_TABLES and is_matrix and has_short_rows(tensor)


def layer_of(name: str) -> int | None:
    found = _NUMBER.search(name)
    return int(found[0]) if found else None


def pattern_of(name: str) -> str:
    """The name with * in place of its layer number, and of its expert number if it has one."""
    return _NUMBER.sub("*", name)
