"""`qpack doctor`."""

import sys

import click

from qpack.doctor import Diagnosis, diagnose
from .failures import EXIT_NO
from .options import json_option
from .output.display import counted, print_json, print_table, say, tell

_MARKS = {True: "ok", False: "PROBLEM", None: "-"}
_PURPOSES = {"server": "`qpack serve`", "CPU": "the CPU"}


@click.command()
@click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "cpu"]),
    default="auto",
    show_default=True,
    help="The device to judge. auto is the one that the other commands would take.",
)
@click.option(
    "--gpu",
    "index",
    type=click.IntRange(0),
    help="The index of the GPU to check. It implies --device cuda.  "
    "[default: the current CUDA device]",
)
@click.option(
    "--all",
    "every_kernel",
    is_flag=True,
    help="Run the self-test of every kernel, which takes minutes.",
)
@json_option
def doctor(device: str, index: int | None, every_kernel: bool, as_json: bool) -> None:
    """Check the GPU and CPU setup, and suggest fixes.

    Checks the driver, CuPy, torch and what `qpack serve` needs, runs the kernels' self-tests, and
    shows which kernels the CPU uses. Exits with 1 if the device is not ready, so --device cuda is
    the gate for a machine that must use its GPU.
    """
    if index is not None:
        if device == "cpu":
            raise click.UsageError("--gpu names a GPU, so it does not go with --device cpu")
        device = "cuda"
    diagnosis = diagnose(device, index, every_kernel, tell)
    if as_json:
        print_json(diagnosis)
    else:
        _print_diagnosis(diagnosis)
    if not diagnosis.ready:
        sys.exit(EXIT_NO)


def _print_diagnosis(diagnosis: Diagnosis) -> None:
    findings = diagnosis.findings
    rows = [(_MARKS[finding.ok], finding.subject, finding.found) for finding in findings]
    print_table(None, rows)
    problems = [finding for finding in findings if finding.ok is False]
    if problems:
        say(f"NOT READY: {counted(len(problems), 'problem')}")
    else:
        say("READY on the CPU" if diagnosis.device == "cpu" else "READY")
    for problem in problems:
        say(f"  for {problem.subject}: {problem.fix}")
    for finding in findings:
        if finding.ok is None and finding.fix:
            purpose = _PURPOSES.get(finding.subject, f"the GPU ({finding.subject})")
            say(f"  only for {purpose}: {finding.fix}")
    if problems and findings[-1].ok:
        say("Models can run on the CPU as it is.")
