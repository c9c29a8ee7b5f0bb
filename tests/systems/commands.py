"""Run the command line, in this process or as the program that pip has installed."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from click.testing import CliRunner

from qpack.cli import main

PROGRAM = shutil.which("qpack", path=sysconfig.get_path("scripts"))
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="this is so only on Windows")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def run_program(*arguments, stdin=b"", status=0):
    """Gives the bytes of its output."""
    done = subprocess.run([PROGRAM, *arguments], input=stdin, capture_output=True, timeout=300)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout
