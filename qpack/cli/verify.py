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
    "--source", type=PATH, metavar="GGUF", help="Also prove that the artifact holds this GGUF."
)
@json_option
def verify(artifact: str, source: str | None, as_json: bool) -> None:
    """Check every byte of an artifact against its digests.

    Exits with 1 if there is damage, or if the source differs.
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
