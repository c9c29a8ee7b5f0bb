"""`qpack verify`."""

import sys

import click

from qpack.converter import verify as verifier
from qpack.converter.verify_gguf import starts_as_gguf
from qpack.loaders.sources import locate
from .failures import EXIT_NO
from .options import PATH, json_option
from .output.display import counted, print_json, say
from .output.progress import showing_progress


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "--source",
    type=PATH,
    metavar="GGUF",
    help="Also compare the artifact with this GGUF, byte for byte.",
)
@click.option(
    "--sha256",
    is_flag=True,
    help="Print the SHA-256 of the GGUF, or of the GGUF that the artifact unpacks to.",
)
@json_option
def verify(model: str, source: str | None, sha256: bool, as_json: bool) -> None:
    """Check a .qpack artifact against its checksums, or that a GGUF is whole, with finite scales.

    Exits with 1 if it is corrupt, if an artifact differs from its source GGUF, or if a weightless
    one's GGUF is missing.
    """
    path, source = locate(model, source)
    with showing_progress("Verifying") as progress:
        result = verifier.verify(path, source, progress, sha256)
    if result.sha256 and not as_json:
        for name, digits in result.sha256.items():
            say(f"{digits}  {name}")
    if as_json:
        print_json(result)
    elif result.ok and starts_as_gguf(path):
        say(f"OK: {model} is whole, and its scales are finite")
    elif result.ok and result.source_checked:
        say(f"OK: {model} is intact, and matches its source")
    elif result.ok:
        say(f"OK: {model} is intact")
    else:
        for problem in result.problems:
            say(problem)
        say(f"FAILED: {counted(len(result.problems), 'problem')}")
    if not result.ok:
        sys.exit(EXIT_NO)
