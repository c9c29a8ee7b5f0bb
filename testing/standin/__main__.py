"""Run a module on the stand-in: `python -m testing.standin qpack doctor`."""

import runpy
import sys

from . import NAME, install

install()
print(f"Running on {NAME}. No time that follows was measured.", file=sys.stderr)
sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
