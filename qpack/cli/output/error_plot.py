"""Draw how far one model's tensors are from another's, by layer and tensor."""

import io
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qpack.converter.diff import ValueChange
from qpack.converter.output import writing
from qpack.format_spec.base.errors import printable
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.gguf.tensor_roles import layer_of, pattern_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS = 40
_MOST_LAYER_LABELS = 40
_LABEL_CHARACTERS = 48
_ERROR = "relative RMS error"


def draw_errors(
    figure: "Figure", title: str, shared: Sequence[str], changes: Sequence[ValueChange]
) -> None:
    """Plot the errors of the tensors that both models have, `shared`. Unchanged ones show 0."""
    errors = dict.fromkeys(shared, 0.0)
    for change in changes:
        errors[change.name] = np.nan if change.relative_rms is None else change.relative_rms
    layered: defaultdict[str, dict[int, float]] = defaultdict(dict)
    others = {}
    for name, error in errors.items():
        if (layer := layer_of(name)) is None:
            others[name] = error
        else:
            row = layered[pattern_of(name)]
            row[layer] = np.maximum(row.get(layer, 0), error)
    rows = _worst({name: np.max(list(row.values())) for name, row in layered.items()})
    bars = _worst(others)
    if hidden := len(layered) + len(others) - len(rows) - len(bars):
        title += f" ({hidden:,} rows with smaller errors are left out)"
    if not changes:
        title += ": no values differ"
    figure.suptitle(printable(title), parse_math=False)
    heights = [len(names) + 1 for names in (rows, bars) if names]
    if not heights:
        return
    figure.set_size_inches(12, 1 + 0.8 * len(heights) + 0.3 * sum(heights))
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    top = float(np.nanmax([0, *errors.values()])) or 1
    if rows:
        _draw_layers(panels[0], {name: layered[name] for name in rows}, top)
    if bars:
        _draw_others(panels[-1], {name: others[name] for name in bars}, top)


def _worst(errors: Mapping[str, float]) -> list[str]:
    ranked = sorted(errors, key=lambda name: -np.nan_to_num(errors[name], nan=np.inf))
    return sorted(ranked[:_MOST_ROWS])


def _draw_layers(axes: "Axes", rows: Mapping[str, Mapping[int, float]], top: float) -> None:
    layers = sorted({layer for row in rows.values() for layer in row})
    grid = np.array([[row.get(layer, np.nan) for layer in layers] for row in rows.values()])
    axes.set_facecolor("lightgrey")
    mesh = axes.pcolormesh(np.ma.masked_invalid(grid), cmap="YlOrRd", vmin=0, vmax=top)
    axes.figure.colorbar(mesh, ax=axes, label=_ERROR, pad=0.01)
    labelled = range(0, len(layers), 1 + len(layers) // _MOST_LAYER_LABELS)
    axes.set_xticks(np.add(labelled, 0.5), [str(layers[index]) for index in labelled])
    has_gaps = np.isnan(grid).any()
    axes.set_xlabel("layer (grey: absent, or not comparable)" if has_gaps else "layer")
    _label_rows(axes, list(rows))


def _draw_others(axes: "Axes", errors: Mapping[str, float], top: float) -> None:
    widths = np.nan_to_num(list(errors.values()))
    bars = axes.barh(np.arange(len(errors)) + 0.5, widths, color="firebrick", height=0.6)
    figures = ["not comparable" if np.isnan(error) else f"{error:.3g}" for error in errors.values()]
    axes.bar_label(bars, figures, padding=3)
    axes.set(xlim=(0, 1.1 * top), xlabel=f"{_ERROR}, outside the layers")
    _label_rows(axes, list(errors))


def _label_rows(axes: "Axes", names: Sequence[str]) -> None:
    labels = [printable(name)[-_LABEL_CHARACTERS:] for name in names]
    axes.set_yticks(np.arange(len(names)) + 0.5, labels, parse_math=False)
    axes.set_ylim(len(names), 0)


def save(figure: "Figure", path: Path, inputs: Sequence[InputFile]) -> None:
    from matplotlib import rc_context

    picture = io.BytesIO()
    # Keep SVG labels as text: they can be searched, and the viewer supplies any missing glyphs.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(picture, format=path.suffix[1:].lower())
    with writing(path, inputs, force=True) as output:
        output.append(picture.getvalue())
