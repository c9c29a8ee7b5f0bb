"""`qpack diff`."""

import sys
from collections.abc import Sequence

import click

from ..converter import diff as differ
from ..converter.diff import Change, Difference, PackingChange
from ..format_spec.store import Store
from .display import format_shape, print_json, print_table, say
from .failures import EXIT_NO
from .options import PATH, json_option
from .progress import showing_progress


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--values", is_flag=True, help="Measure how far each changed tensor moved.")
@click.option("--weights-only", is_flag=True, help="Leave packing out of the comparison.")
@json_option
def diff(a: str, b: str, values: bool, weights_only: bool, as_json: bool) -> None:
    """Compare two models, each a GGUF or an artifact.

    Exits with 1 if they differ.
    """
    with Store(a) as first, Store(b) as second, showing_progress("Comparing") as progress:
        found = differ.diff(
            first, second, values=values, weights_only=weights_only, progress=progress
        )
    if as_json:
        print_json(found)
    else:
        _print_sections(found)
        say(_verdict(found))
    if not found.same:
        sys.exit(EXIT_NO)


def _print_sections(found: Difference) -> None:
    _section("Metadata", [(c.name, _from_to(c)) for c in found.metadata])
    _section("Added tensors", [(name,) for name in found.added])
    _section("Removed tensors", [(name,) for name in found.removed])
    reshaped = [(c.name, f"{format_shape(c.a)} -> {format_shape(c.b)}") for c in found.reshaped]
    _section("Reshaped tensors", reshaped)
    _section("Retyped tensors", [(c.name, _from_to(c)) for c in found.retyped])
    _section("Changed weights", [(name,) for name in found.changed])
    if found.values:
        say("Values")
        rows = [(v.name, _figure(v.largest), _figure(v.relative_rms), v.note) for v in found.values]
        print_table(["tensor", "largest", "relative RMS", ""], rows, right={1, 2}, indent=2)
        say()
    if found.packing:
        say("Packing")
        print_table(None, [row for c in found.packing for row in _packing_rows(c)], indent=2)
        say()


def _packing_rows(change: PackingChange) -> list[tuple[str, str]]:
    if change.name == "transforms":
        rows = [(change.name, change.a), ("", f"-> {change.b}")]
    else:
        rows = [(change.name, f"{change.a} -> {change.b}")]
    if change.tensors:
        more = f" and {len(change.tensors) - 1:,} more" if change.tensors[1:] else ""
        rows.append(("", f"in {change.tensors[0]}{more}"))
    return rows


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        say(f"{title} ({len(rows):,})")
        print_table(None, rows, indent=2)
        say()


def _from_to(change: Change) -> str:
    if change.a == change.b:
        return f"{change.a} (the contents or the type changed)"
    return " -> ".join("(none)" if side is None else side or '""' for side in (change.a, change.b))


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _verdict(found: Difference) -> str:
    tensors = [found.added, found.removed, found.reshaped, found.retyped, found.changed]
    parts = {"metadata": bool(found.metadata), "weights": any(tensors)}
    if found.packing is not None:
        parts["packing"] = bool(found.packing)
    verdicts = [f"{part}: {'DIFFERENT' if differs else 'same'}" for part, differs in parts.items()]
    return ", ".join(verdicts + ["packing: not compared"] * (found.packing is None))
