"""Run the command line, in this process or in one of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from qpack.cli import main

ROOT = Path(__file__).parents[2]
# A prelude after which no thread can start, since none can get its stack.
NO_THREADS = "import threading; threading.stack_size(1 << 47)"
# Whether a command compiles depends on which tests ran before it, so its notice is left out.
_COMPILING = r"(?m)^compiling kernels for this CPU.*\n"


def run(*args, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, args)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    result.stderr_bytes = re.sub(_COMPILING.encode(), b"", result.stderr_bytes or b"")
    return result


def run_json(*args, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    found = json.loads(run(*args, "--json", status=status).stdout, parse_constant=refuse)
    assert isinstance(found, dict)
    return found


def refusal(*args):
    """The one line with which a command exits 2."""
    result = run(*args, status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    return result.stderr


# A shell's background job, which a run of the tests may be, ignores SIGINT.
_TAKE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"


def start(*args, prelude="", env=None, **popen):
    """`prelude` is Python that runs before the command."""
    command = "import runpy; runpy.run_module('qpack', run_name='__main__')"
    script = "\n".join([_TAKE_CTRL_C, prelude, command])
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, args)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | popen,
    )


def finish(process):
    stdout, stderr = process.communicate(timeout=120)
    if isinstance(stderr, str):
        stderr = re.sub(_COMPILING, "", stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


# The kernel's own peak, because ru_maxrss would start from that of the test process.
_MEASURE = """
import atexit, pathlib
@atexit.register
def report():
    print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def measure(*args):
    """The finished process, and its peak memory in MiB."""
    result = finish(start(*args, prelude=_MEASURE))
    return result, int(result.stdout.splitlines()[-1]) / 1024
