"""`qpack diff`."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import click

from qpack.converter import diff as differ
from qpack.converter.diff import Change, Difference, PackingChange, ValueChange
from qpack.converter.output import check_destination, file_to_write
from qpack.converter.summary import Size
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.store import Store
from qpack.loaders.sources import locate
from qpack.system.console import command_line
from .failures import EXIT_NO
from .options import PATH, all_option, json_option
from .output.display import format_shape, print_json, print_table, say
from .output.error_plot import draw_errors, save
from .output.figure import new_figure
from .output.layers import across_layers
from .output.progress import showing_progress

# For the sections. The sizes, the summary and the advice take five more.
_MOST_LINES = 43


@click.command()
@click.argument("model_a", type=PATH, metavar="A")
@click.argument("model_b", type=PATH, metavar="B")
@click.option(
    "--values",
    is_flag=True,
    help="Dequantize each tensor that differs, and show its largest and relative RMS error.",
)
@click.option(
    "--plot",
    type=PATH,
    metavar="OUT.svg",
    help="With --values: plot the errors by layer and tensor to this file.",
)
@click.option(
    "--weights-only",
    is_flag=True,
    help="Compare only weights and metadata, not how two artifacts are packed.",
)
@all_option
@json_option
def diff(
    model_a: str,
    model_b: str,
    values: bool,
    plot: str | None,
    weights_only: bool,
    everything: bool,
    as_json: bool,
) -> None:
    """Compare two models, each a GGUF or a .qpack artifact.

    Exits with 1 if they differ.
    """
    if plot is not None and not values:
        raise click.UsageError("--plot needs --values")
    path = None if plot is None else file_to_write(plot)
    with Store(*locate(model_a)) as first, Store(*locate(model_b)) as second:
        if path:
            figure = new_figure(path)
            check_destination(path, [*first.files, *second.files], force=True)
        with showing_progress("Comparing") as progress:
            found = differ.diff(
                first, second, values=values, weights_only=weights_only, progress=progress
            )
        if path:
            shared = [name for name in first.tensors if name in second.tensors]
            title = f"{second.path.name} against {first.path.name}"
            draw_errors(figure, title, shared, found.values or [])
            save(figure, path, [*first.files, *second.files])
    if as_json:
        print_json(found)
    else:
        print_table(None, map(_size_row, (model_a, model_b), found.models), right={1, 2})
        say(_summary(found))
        sections = [section for section in _sections(found, everything) if section.entries]
        _print_sections(sections, everything)
        if found.retyped or found.changed:
            say()
            command = command_line(["qpack", "eval", model_a, model_b])
            say(f"To compare their predictions: {command} --text FILE")
    if not found.same:
        sys.exit(EXIT_NO)


def _size_row(name: str, size: Size) -> tuple[str, str, str]:
    bits = size.bits_per_weight
    return name, format_size(size.bytes), f"{bits:.2f} bits a weight" if bits else ""


@dataclass(frozen=True)
class _Section:
    """A titled table. An entry is a few rows. With a `header`, columns 2 and 3 are numbers."""

    title: str
    entries: Sequence[Sequence[Sequence[str]]]
    header: Sequence[str] | None = None
    # Each row is one line, which is printed as it is.
    is_text: bool = False

    def lines(self, shown: int) -> int:
        """With the title, the blank line before it, and any count of the entries left out."""
        count = 2 + sum(len(entry) for entry in self.entries[:shown])
        if self.header:
            count += 1
        if shown < len(self.entries):
            count += 1
        return count


def _print_sections(sections: Sequence[_Section], everything: bool) -> None:
    shown = max((len(section.entries) for section in sections), default=0)
    if not everything:
        shown = min(shown, _MOST_LINES)
        while shown > 1 and sum(section.lines(shown) for section in sections) > _MOST_LINES:
            shown -= 1
    for section in sections:
        say()
        say(section.title)
        rows = [row for entry in section.entries[:shown] for row in entry]
        if section.is_text:
            for (line,) in rows:
                say(line)
        else:
            print_table(section.header, rows, right={1, 2} if section.header else (), indent=2)
        if hidden := len(section.entries[shown:]):
            say(f"  and {hidden:,} more; --all lists them")


def _sections(found: Difference, apart: bool) -> list[_Section]:
    def tensors(title: str, named: Iterable[tuple[str, str]]) -> _Section:
        lines = across_layers(named, apart)
        count = sum(len(texts) for _, texts in lines)
        return _Section(f"{title} ({count:,})", [[(label, texts[0])] for label, texts in lines])

    metadata = [[(change.name, _from_to(change))] for change in found.metadata]
    reshaped = [
        (change.name, f"{format_shape(change.a)} -> {format_shape(change.b)}")
        for change in found.reshaped
    ]
    return [
        _Section(f"Metadata ({len(metadata):,})", metadata),
        *(
            _Section(f"Changes to {key}", [[(line,)] for line in lines], is_text=True)
            for key, lines in found.chat_templates.items()
        ),
        tensors("Added tensors", ((name, "") for name in found.added)),
        tensors("Removed tensors", ((name, "") for name in found.removed)),
        tensors("Reshaped tensors", reshaped),
        tensors("Retyped tensors", ((change.name, _from_to(change)) for change in found.retyped)),
        tensors("Changed weights", ((name, "") for name in found.changed)),
        _values(found.values or [], apart),
        _Section("Packing", [_packing_rows(change, apart) for change in found.packing or []]),
    ]


def _values(changes: Sequence[ValueChange], apart: bool) -> _Section:
    """The table of errors, worst first. Tensors that share a line show their worst figures."""

    def badness(change: ValueChange) -> float:
        return math.inf if change.relative_rms is None else change.relative_rms

    ranked = ((change.name, change) for change in sorted(changes, key=badness, reverse=True))
    entries = []
    for label, (worst, *others) in across_layers(ranked, apart, lambda change: change.note):
        largest = worst.largest
        if largest:
            largest = max(change.largest or 0 for change in (worst, *others))
        note = worst.note
        if others and not note:
            note = f"at worst, in {worst.name}"
        entries.append([(label, _figure(largest), _figure(worst.relative_rms), note)])
    return _Section("Values", entries, ["tensor", "largest", "relative RMS", ""])


def _packing_rows(change: PackingChange, apart: bool) -> list[tuple[str, str]]:
    if change.name == "transforms":
        rows = [(change.name, change.a), ("", f"-> {change.b}")]
    else:
        rows = [(change.name, f"{change.a} -> {change.b}")]
    if apart or not change.tensors:
        return rows + [("", f"in {name}") for name in change.tensors]
    (label, first), *_ = across_layers(((name, None) for name in change.tensors), apart)
    more = len(change.tensors) - len(first)
    where = f"in {label} and {more:,} more" if more else f"in {label}"
    return [*rows, ("", where)]


def _from_to(change: Change[str | None]) -> str:
    if change.a == change.b:
        return f"{change.a} (the contents or the type changed)"
    return " -> ".join("(none)" if side is None else side or '""' for side in (change.a, change.b))


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _summary(found: Difference) -> str:
    tensors = [found.added, found.removed, found.reshaped, found.retyped, found.changed]
    parts = {"metadata": bool(found.metadata), "weights": any(tensors)}
    if found.packing is not None:
        parts["packing"] = bool(found.packing)
    answers = [f"{part}: {'DIFFERENT' if differs else 'same'}" for part, differs in parts.items()]
    if found.packing is None:
        answers.append("packing: not compared")
    return ", ".join(answers)
