"""Tells a model's own layers from the multi-token prediction (MTP) layers that follow them."""

from qpack.format_spec.base.errors import warn
from qpack.format_spec.gguf.tensor_roles import layer_of
from .architectures.hparams import Count, Hparams, Size
from .header import Header

_MTP = "nextn_predict_layers"


def layer_count(header: Header) -> int:
    """The number of layers, not counting trailing MTP layers, which only draft.

    A file may declare MTP layers that `block_count` leaves out. So a layer is only taken for one if
    it has `nextn` tensors, or has been removed.
    """
    blocks: int = header.get(header.arch_key_name("block_count"), Size)
    declared: int = header.get(header.arch_key_name(_MTP), Count, 0)
    if declared and (declared >= blocks or 0 not in _layers_with(header, "")):
        header.refuse("it holds only MTP layers, as another model's draft")
    ordinary = _layers_with(header, "") - _layers_with(header, ".nextn.")
    candidates = range(blocks - declared, blocks)
    layers = next((index for index in candidates if index not in ordinary), blocks)
    if layers > len(header.tensors):
        header.refuse(f"it has {layers} layers, but only {len(header.tensors)} tensors")
    return layers


def mtp_tensors(header: Header, layers: int) -> set[str]:
    """The tensors of the MTP layers, which follow the model's own `layers`, counted or not."""
    counted = range(layers, header.get(header.arch_key_name("block_count"), int))
    marked = _layers_with(header, ".nextn.")
    tensors = set()
    for name in header.tensors:
        layer = layer_of(name) if name.startswith("blk.") else None
        if layer and layer >= layers and (layer in counted or layer in marked):
            tensors.add(name)
    return tensors


def warn_of_missing_mtp_layer(hparams: Hparams) -> None:
    header = hparams.header
    layers = len(hparams.layers)
    key = header.arch_key_name(_MTP)
    declared_layers = header.get(header.arch_key_name("block_count"), int) - header.get(key, int, 0)
    if layers > declared_layers and not mtp_tensors(header, layers):
        warn(
            f"{header.path}: {key!r} declares an MTP layer, but the file holds none, so "
            f"all {layers} layers are run"
        )


def _layers_with(header: Header, part: str) -> set[int | None]:
    return {layer_of(name) for name in header.tensors if name.startswith("blk.") and part in name}
