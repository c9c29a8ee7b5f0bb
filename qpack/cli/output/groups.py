"""The table of bytes by type and layout, which `convert` and `inspect` share."""

from collections.abc import Sequence

from qpack.converter.summary import Group
from qpack.format_spec.artifact.manifest import AS_IS
from qpack.format_spec.base.sizes import format_size
from .display import print_table


def print_groups(groups: Sequence[Group]) -> None:
    total = sum(group.layout_bytes for group in groups) or 1
    rows = [
        (
            group.type,
            group.layout,
            f"{len(group.tensors):,}",
            format_size(group.layout_bytes),
            f"{group.layout_bytes / total:.1%}",
            _note(group),
        )
        for group in groups
    ]
    note = "note" if any(row[-1] for row in rows) else ""
    print_table(["type", "layout", "tensors", "size", "share", note], rows, right={2, 3, 4})


def _note(group: Group) -> str:
    extra = group.layout_bytes - group.source_bytes
    notes = []
    if group.reason:
        notes.append(f"kept as it is: {group.reason}" if group.layout == AS_IS else group.reason)
    if extra:
        notes.append(f"{format_size(extra)} over raw")
    return "; ".join(notes)
