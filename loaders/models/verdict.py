"""Predicts from a file's header, without torch, whether `from_pretrained` can run it."""

from qpack.format_spec.base.errors import DamageError, FormatError, MissingSourceError
from qpack.format_spec.store import Store
from .config import read_facts
from .header import Header, UnsupportedModelError
from .inventory import match_tensors
from .tokenizer.recipe import read_recipe


def runs_in_transformers(store: Store) -> tuple[bool | None, str]:
    """Whether the model runs, and if not, why. None if a weightless artifact's GGUF is missing."""
    try:
        header = Header.of(store, str(store.path))
        facts = read_facts(header)
        read_recipe(header, facts["vocab_size"])
        match_tensors(facts)
    except UnsupportedModelError as refusal:
        return False, refusal.args[1]
    except MissingSourceError as error:
        return None, str(error)
    except (DamageError, FormatError) as error:
        return False, str(error)
    return True, ""


def cached_values(store: Store) -> int | None:
    """KV cache elements per token, ignoring sliding windows. None for an unsupported model."""
    try:
        facts = read_facts(Header.of(store, str(store.path)))
    except (DamageError, FormatError, MissingSourceError):
        return None
    return sum(facts.at(layer)["cached"] for layer in facts.layers)
