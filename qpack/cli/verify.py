"""`qpack verify`."""

import sys

import click

from qpack.converter import verify as verifier
from qpack.loaders.sources import locate
from .failures import EXIT_NO
from .options import PATH, json_option
from .output.display import counted, print_json, say
from .output.progress import showing_progress


@click.command()
@click.argument("artifact", type=PATH)
@click.option(
    "--source",
    type=PATH,
    metavar="GGUF",
    help="Also compare the artifact with this GGUF, byte for byte.",
)
@json_option
def verify(artifact: str, source: str | None, as_json: bool) -> None:
    """Check every byte of a .qpack artifact against its checksums.

    Exits with 1 if it is corrupt, or if it differs from its source GGUF.
    """
    path, source = locate(artifact, source)
    with showing_progress("Verifying") as progress:
        result = verifier.verify(path, source, progress)
    if as_json:
        print_json(result)
    elif result.ok:
        say(f"OK: {artifact} is intact{', and matches its source' * result.source_checked}")
    else:
        for problem in result.problems:
            say(problem)
        say(f"FAILED: {counted(len(result.problems), 'problem')}")
    if not result.ok:
        sys.exit(EXIT_NO)
