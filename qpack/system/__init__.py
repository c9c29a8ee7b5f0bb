"""Every call that differs between Linux, macOS and Windows.

Other modules use `SYSTEM` only to choose a compiler, to check what is installed, or to word their
advice. The kernels' counterpart is loaders/cpu/kernels/system.h.
"""

import sys
from enum import Enum


class System(Enum):
    LINUX = "Linux"
    MACOS = "macOS"
    WINDOWS = "Windows"


SYSTEM = {"win32": System.WINDOWS, "darwin": System.MACOS}.get(sys.platform, System.LINUX)
