"""Group the tensors that repeat in every layer, to print them on one line."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from qpack.format_spec.gguf.tensor_roles import pattern_of

Item = TypeVar("Item")


def across_layers(
    named: Iterable[tuple[str, Item]],
    apart: bool,
    alike: Callable[[Item], Hashable] = lambda item: item,
) -> list[tuple[str, list[Item]]]:
    """Each line's label and items. Unless `apart`, layers with equal `alike` keys share a line."""
    lines = defaultdict(list)
    for name, item in named:
        lines[name if apart else pattern_of(name), alike(item)].append((name, item))
    labelled = []
    for (pattern, _), line in lines.items():
        first_name, _ = line[0]
        label = f"{pattern} x {len(line):,}" if len(line) > 1 else first_name
        labelled.append((label, [item for _, item in line]))
    return labelled
