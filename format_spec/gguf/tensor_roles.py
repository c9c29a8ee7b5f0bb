"""How a model uses a tensor, going by the names that GGUF gives them."""

from collections.abc import Container


def is_only_looked_up(name: str, names: Container[str]) -> bool:
    """True of an embedding, unless the model has no head and multiplies by its tokens' instead."""
    is_tied_head = name == "token_embd.weight" and "output.weight" not in names
    return name.endswith("_embd.weight") and not is_tied_head
