"""Group the tensors that repeat in every layer, to print them on one line."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from qpack.format_spec.gguf.tensor_roles import pattern_of

T = TypeVar("T")


def across_layers(
    named: Iterable[tuple[str, T]], apart: bool, alike: Callable[[T], Hashable] = lambda item: item
) -> list[tuple[str, list[T]]]:
    """Each line's label and items. Unless `apart`, layers with equal `alike` keys share a line."""
    lines = defaultdict(list)
    for name, item in named:
        lines[name if apart else pattern_of(name), alike(item)].append((name, item))
    return [
        (f"{pattern} x {len(line):,}" if line[1:] else line[0][0], [item for _, item in line])
        for (pattern, _), line in lines.items()
    ]
