"""What `from_pretrained` would make of a file, as far as its header can tell. Needs no torch."""

from qpack.format_spec.base.errors import DamageError, FormatError, MissingSourceError
from qpack.format_spec.store import Store
from .config import read_facts
from .header import Header, UnsupportedModelError
from .inventory import match_tensors
from .tokenizer.recipe import read_recipe


def runs_in_transformers(store: Store) -> tuple[bool | None, str]:
    """The answer, None if a weightless artifact's GGUF is missing, and the reason if not yes."""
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
    """Of keys and values, for each token, if no layer slid. None if the model is not served."""
    try:
        facts = read_facts(Header.of(store, str(store.path)))
    except (DamageError, FormatError, MissingSourceError):
        return None
    return sum(facts.at(layer)["cached"] for layer in facts.layers)
