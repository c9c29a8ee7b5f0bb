"""Predicts from a file's header, without torch, whether transformers and vLLM can run it."""

from qpack.format_spec.base.errors import DamageError, FormatError, MissingSourceError
from qpack.format_spec.store import Store
from .architectures import RECORDS, architecture_of
from .config import read_facts
from .header import Header, UnsupportedModelError
from .inventory import bias_of, match_tensors, refuse_scales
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


def why_not_served(header: Header) -> str | None:
    """The reason that `qpack serve` gives for refusing this file, or None if it takes the file."""
    try:
        require_servable(header)
    except UnsupportedModelError as refusal:
        return str(refusal.args[1])
    return None


def require_servable(header: Header, with_tokenizer: bool = True, ranks: int = 1) -> None:
    """Refuse a file that vLLM cannot run on `ranks` tensor-parallel ranks."""
    facts = read_facts(header)
    if not (architecture := architecture_of(header)).on_vllm:
        served = ", ".join(record.models for record in RECORDS if record.on_vllm)
        header.refuse(
            f"its architecture, {architecture.name!r} ({architecture.models}), runs only in "
            f"`qpack generate`, `qpack chat` and qpack.hf. On vLLM, qpack serves {served}"
        )
    sources = match_tensors(facts)
    refuse_scales(header, sources, "under vLLM")
    if any(one.kind == "router" and bias_of(name) in sources for name, one in sources.items()):
        header.refuse("its routers have a bias, for which vLLM's have no place")
    heads, shared = facts["num_attention_heads"], facts["num_key_value_heads"]
    if ranks > 1 and (heads % ranks or max(shared, ranks) % min(shared, ranks)):
        header.refuse(
            f"{ranks} ranks cannot share its {heads} heads and {shared} key and value heads "
            "equally; pipeline parallelism has no such rule"
        )
    if with_tokenizer:
        read_recipe(header, facts["vocab_size"])


def cached_values(store: Store) -> int | None:
    """KV cache elements per token, ignoring sliding windows. None for an unsupported model."""
    try:
        facts = read_facts(Header.of(store, str(store.path)))
    except (DamageError, FormatError, MissingSourceError):
        return None
    return sum(facts.at(layer)["cached"] for layer in facts.layers)
