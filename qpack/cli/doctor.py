"""`qpack doctor`."""

import sys

import click

from qpack.doctor import Finding, diagnose
from .failures import EXIT_NO
from .options import json_option
from .output.display import counted, print_json, print_table, say, tell

_MARKS = {True: "ok", False: "PROBLEM", None: "-"}


@click.command()
@click.option("--gpu", "index", type=click.IntRange(0), help="Its number.  [default: the current]")
@click.option("--all", "every_kernel", is_flag=True, help="Check every kernel; takes minutes.")
@json_option
def doctor(index: int | None, every_kernel: bool, as_json: bool) -> None:
    """Say whether this machine is ready to run qpack on a GPU, and if not, what to run.

    It also says how the CPU multiplies. Exits with 1 if the GPU is not ready.
    """
    diagnosis = diagnose(index, every_kernel, tell)
    if as_json:
        print_json(diagnosis)
    else:
        print_table(None, [(_MARKS[f.ok], _shown(f), f.found) for f in diagnosis.findings])
        problems = [finding for finding in diagnosis.findings if finding.ok is False]
        say(f"NOT READY: {counted(len(problems), 'problem')}" if problems else "READY")
        for problem in problems:
            say(f"  for {_shown(problem)}: {problem.fix}")
        if problems and diagnosis.findings[-1].ok:
            say("Models can run on the CPU as it is.")
    if not diagnosis.ready:
        sys.exit(EXIT_NO)


def _shown(finding: Finding) -> str:
    """The JSON's name for the self-tests is part of a release, so it stays as it is."""
    return "self-tests" if finding.subject == "known answers" else finding.subject
