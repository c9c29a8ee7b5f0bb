"""The `qpack` command."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from qpack.system.console import prepare_output
from qpack.system.interrupts import handling_interrupts, leave_at_once, on_interrupt
from .failures import reporting_failures, stand_in_for_closed_streams
from .output.display import say

# Each is a module here that defines a command of the same name.
_COMMANDS = [
    "list",
    "convert",
    "unpack",
    "inspect",
    "verify",
    "check",
    "diff",
    "eval",
    "bench",
    "serve",
    "generate",
    "chat",
    "doctor",
]


class _Commands(click.Group):
    """Imports only the command that runs: some of the others need torch."""

    def __call__(self, *args: Any, **options: Any) -> None:
        """Run as the process's own program. Other programs call `main`."""
        on_interrupt(leave_at_once)
        # Importing NumPy would start a spinning thread for each core, and fail if one is refused.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # Imports leave no garbage to speak of, so looking for it would only delay the start.
        gc.disable()
        try:
            unwinding = handling_interrupts(signal.default_int_handler)
            self.main(*args, prog_name="qpack", obj=unwinding, **options)
        except Exception:
            # Python exits with 1 on a crash, but qpack uses 1 for a negative result.
            sys.excepthook(*sys.exc_info())
            sys.exit(2)

    def main(self, *args: Any, **options: Any) -> Any:
        stand_in_for_closed_streams()
        prepare_output()
        # click would expand * and $NAME in every argument on Windows, even in a quoted prompt.
        return super().main(*args, windows_expand_args=False, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # A submodule named list would hide the built-in here.
        name = "list_models" if cmd_name == "list" else cmd_name
        command: click.Command = getattr(import_module(f".{name}", __name__), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with reporting_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with reporting_failures():
            return super().invoke(ctx)


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    from importlib import metadata

    from qpack.format_spec.artifact.manifest import FORMAT_VERSION

    try:
        release = metadata.version("qpack-gguf")
    except metadata.PackageNotFoundError:
        release = "from a checkout"
    say("qpack {} (format {}.{})".format(release, *FORMAT_VERSION))
    ctx.exit()


@click.group("qpack", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show qpack's version and the format version that it writes.",
)
@click.pass_context
def main(ctx: click.Context) -> None:
    """Pack GGUF models losslessly, and run them on NVIDIA GPUs and on CPUs.

    `qpack convert` packs a GGUF into an artifact: one .qpack file for both GPU and CPU, with the
    quantized weights reordered for qpack's kernels.

    A model can be a file, a folder that holds one, a name in Ollama's store such as smollm2:135m,
    or one on the Hugging Face Hub: org/repo:Q4_K_M, hf://org/repo, or a URL. `qpack list` shows
    those on this machine.

    Exit status: 0 for success, 1 for a negative result (differences, corruption, a failed check), 2
    for an error.
    """
    # The command is imported by now. While it runs, this context makes Ctrl-C a KeyboardInterrupt.
    if ctx.obj:
        ctx.with_resource(ctx.obj)
        gc.freeze()
        gc.enable()
