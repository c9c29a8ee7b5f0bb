"""Total sizes of a manifest's tensors, by type and layout."""

from collections import defaultdict

import msgspec

from qpack.format_spec.artifact.manifest import AS_IS, Manifest, Tensor
from qpack.format_spec.artifact.transforms import trace


class Group(msgspec.Struct, frozen=True):
    """Tensors with the same type, the same layout and the same `reason` for that layout."""

    type: str
    layout: str
    reason: str
    tensors: list[str]
    source_bytes: int
    layout_bytes: int


def layout_bytes(tensor: Tensor, manifest: Manifest) -> int:
    tiling = trace(tensor, tensor.transforms, manifest.layouts)
    return tiling.nbytes if tiling else tensor.nbytes


def group_tensors(manifest: Manifest) -> list[Group]:
    """Group the tensors. Packed groups come first, and larger ones before smaller."""
    members = defaultdict(list)
    for tensor in manifest.tensors:
        members[tensor.type.name, tensor.layout, tensor.reason].append(tensor)
    groups = [
        Group(
            *key,
            tensors=[tensor.name for tensor in tensors],
            source_bytes=sum(tensor.nbytes for tensor in tensors),
            layout_bytes=sum(layout_bytes(tensor, manifest) for tensor in tensors),
        )
        for key, tensors in members.items()
    ]
    return sorted(groups, key=lambda group: (group.layout == AS_IS, -group.source_bytes))
