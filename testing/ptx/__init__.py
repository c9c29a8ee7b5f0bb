"""Run NVRTC's PTX on the CPU, to test kernels without a GPU.

`syntax` parses a kernel, `flow` cuts it into basic blocks, and `instructions` turns each statement
into an operation of the C++ in `core/`, which runs a warp at a time. `Kernel` ties it together.

Not modelled: races in global memory, calls, warp operations on part of a warp, and the last bits of
the `.approx` instructions.
"""

from .errors import Fault
from .kernel import Kernel
from .memory import Memory
from .traffic import Traffic

__all__ = ["Fault", "Kernel", "Memory", "Traffic"]
