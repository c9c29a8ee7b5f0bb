"""Makes sure that no layer and no RoPE key of a file is passed over without a word."""

from collections.abc import Iterator

from qpack.format_spec.gguf.tensor_roles import layer_of
from .architectures.facts import Count, Facts, Size
from .header import Header

_MTP = "nextn_predict_layers"
# RoPE keys that llama.cpp applies in only some models, or only under YaRN. Wherever it applies one,
# the architecture's record reads it.
_ROPE_KEYS_OF_OTHER_MODELS = (
    "rope.dimension_count_swa",
    "rope.dimension_sections",
    "rope.freq_base_spatial",
    "rope.freq_base_swa",
    "rope.scaling.alpha",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
)


def layer_count(header: Header) -> int:
    """The number of layers, not counting trailing MTP layers, which qpack does not run.

    A file may declare MTP layers that `block_count` leaves out. So a layer is only taken for one if
    it has `nextn` tensors, or has been removed.
    """
    blocks, declared = header.own("block_count", Size), header.own(_MTP, Count, 0)
    if declared and (declared >= blocks or "blk.0.attn_norm.weight" not in header.tensors):
        header.refuse("it holds only MTP layers, as another model's draft")
    ordinary = _layers_with(header, "") - _layers_with(header, ".nextn.")
    layers: int = next((i for i in range(blocks - declared, blocks) if i not in ordinary), blocks)
    if layers > len(header.tensors):
        header.refuse(f"it has {layers} layers, but only {len(header.tensors)} tensors")
    return layers


def mtp_tensors(header: Header, layers: int) -> set[str]:
    """The tensors of the MTP layers, which follow the model's own, counted or not."""
    counted, marked = range(layers, header.own("block_count", int)), _layers_with(header, ".nextn.")
    found = {name: layer_of(name) for name in header.tensors if name.startswith("blk.")}
    return {n for n, i in found.items() if i and i >= layers and (i in counted or i in marked)}


def doubts(facts: Facts) -> Iterator[str]:
    """Warnings about what the file declares, and does not hold."""
    header, layers = facts.header, len(facts.layers)
    is_held = bool(mtp_tensors(header, layers))
    if layers > header.own("block_count", int) - header.own(_MTP, int, 0) and not is_held:
        yield (
            f"{header.own_name(_MTP)!r} declares an MTP layer, but the file holds none, so all "
            f"{layers} layers are run"
        )


def refuse_unread_rope_keys(facts: Facts) -> None:
    """Refuse a RoPE key that no setting has read, unless llama.cpp is known to ignore it too."""
    if "rope_parameters" not in facts.settings:
        return
    prefix = facts.header.own_name("")
    for name in facts.header.metadata:
        key = name.removeprefix(prefix)
        is_known = key in facts.asked or key in _ROPE_KEYS_OF_OTHER_MODELS
        if name.startswith(f"{prefix}rope.") and not is_known:
            facts.refuse(key, "is a RoPE setting that qpack does not know, and so cannot follow")


def _layers_with(header: Header, part: str) -> set[int | None]:
    return {layer_of(name) for name in header.tensors if name.startswith("blk.") and part in name}
