"""`qpack unpack`."""

import click

from qpack.converter import unpack as unpacker
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.sources import locate
from .options import PATH, force_option, json_option, source_option
from .output.display import print_json, say
from .output.progress import showing_progress


@click.command()
@click.argument("artifact", type=PATH)
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="The GGUF to write; for a split model, the folder for its shards.",
)
@source_option
@force_option
@json_option
def unpack(artifact: str, output: str, source: str | None, force: bool, as_json: bool) -> None:
    """Restore the GGUF from a .qpack artifact, byte for byte."""
    artifact, source = locate(artifact, source)
    with showing_progress("Unpacking") as progress:
        paths = unpacker.unpack(artifact, output, source, force=force, progress=progress)
    sizes = {str(path): path.stat().st_size for path in paths}
    if as_json:
        print_json({"files": list(sizes), "bytes": sum(sizes.values())})
    else:
        for path, nbytes in sizes.items():
            say(f"Wrote {path} ({format_size(nbytes)})")
