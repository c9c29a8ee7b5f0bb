"""Starts a script of qpack's in a process of its own, for work that may hang or crash."""

import os
import subprocess
import sys
from pathlib import Path


def start_script(script: Path, *arguments: str) -> "subprocess.Popen[bytes]":
    """With pipes to its standard input and output."""
    return subprocess.Popen(
        # It gets this process's search path, so it can skip the slow `site` module.
        [sys.executable, "-P", "-S", script, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        # A terminal's Ctrl-C is meant for a reply.
        start_new_session=True,
    )
