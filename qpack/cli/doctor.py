"""`qpack doctor`."""

import sys

import click

from qpack.doctor import Finding, diagnose
from .failures import EXIT_NO
from .options import json_option
from .output.display import counted, print_json, print_table, say, tell

_MARKS = {True: "ok", False: "PROBLEM", None: "-"}


@click.command()
@click.option(
    "--gpu",
    "index",
    type=click.IntRange(0),
    help="The index of the GPU to check.  [default: the current CUDA device]",
)
@click.option(
    "--all",
    "every_kernel",
    is_flag=True,
    help="Run the self-test of every kernel, which takes minutes.",
)
@json_option
def doctor(index: int | None, every_kernel: bool, as_json: bool) -> None:
    """Check the GPU and CPU setup, and suggest fixes.

    Checks the driver, CuPy, torch and what `qpack serve` needs, runs the kernels' self-tests, and
    shows which kernels the CPU uses. Exits with 1 if the GPU is not ready, even if models can run
    on the CPU.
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
        for extra in diagnosis.findings:
            if extra.subject == "server" and extra.fix:
                say(f"  only for `qpack serve`: {extra.fix}")
        if problems and diagnosis.findings[-1].ok:
            say("Models can run on the CPU as it is.")
    if not diagnosis.ready:
        sys.exit(EXIT_NO)


def _shown(finding: Finding) -> str:
    """The subject as it is printed. The JSON keeps "known answers", for compatibility."""
    return "self-tests" if finding.subject == "known answers" else finding.subject
