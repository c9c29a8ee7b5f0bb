"""Tells a model's own layers from the multi-token prediction (MTP) layers that follow them."""

from collections.abc import Iterator

from qpack.format_spec.gguf.tensor_roles import layer_of
from .architectures.hparams import Count, Hparams, Size
from .header import Header

_MTP = "nextn_predict_layers"


def layer_count(header: Header) -> int:
    """The number of layers, not counting trailing MTP layers, which qpack does not run.

    A file may declare MTP layers that `block_count` leaves out. So a layer is only taken for one if
    it has `nextn` tensors, or has been removed.
    """
    blocks, declared = header.arch_key("block_count", Size), header.arch_key(_MTP, Count, 0)
    if declared and (declared >= blocks or "blk.0.attn_norm.weight" not in header.tensors):
        header.refuse("it holds only MTP layers, as another model's draft")
    ordinary = _layers_with(header, "") - _layers_with(header, ".nextn.")
    layers: int = next((i for i in range(blocks - declared, blocks) if i not in ordinary), blocks)
    if layers > len(header.tensors):
        header.refuse(f"it has {layers} layers, but only {len(header.tensors)} tensors")
    return layers


def mtp_tensors(header: Header, layers: int) -> set[str]:
    """The tensors of the MTP layers, which follow the model's own, counted or not."""
    counted, marked = (
        range(layers, header.arch_key("block_count", int)),
        _layers_with(header, ".nextn."),
    )
    found = {name: layer_of(name) for name in header.tensors if name.startswith("blk.")}
    return {n for n, i in found.items() if i and i >= layers and (i in counted or i in marked)}


def doubts(hparams: Hparams) -> Iterator[str]:
    """Warnings about what the file declares, and does not hold."""
    header, layers = hparams.header, len(hparams.layers)
    is_held = bool(mtp_tensors(header, layers))
    if layers > header.arch_key("block_count", int) - header.arch_key(_MTP, int, 0) and not is_held:
        yield (
            f"{header.arch_key_name(_MTP)!r} declares an MTP layer, but the file holds none, so "
            f"all {layers} layers are run"
        )


def _layers_with(header: Header, part: str) -> set[int | None]:
    return {layer_of(name) for name in header.tensors if name.startswith("blk.") and part in name}
