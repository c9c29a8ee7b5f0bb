"""An empty matplotlib figure, for a command that draws one."""

from pathlib import Path
from typing import TYPE_CHECKING

from qpack.format_spec.base.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(path: Path) -> "Figure":
    """Make an empty figure. Call it before the run, so that a bad path or install fails early."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib; install qpack's plot extra") from None
    figure = Figure(figsize=(14, 7), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot draw {path}: end its name in .svg, .png or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")
    return figure
