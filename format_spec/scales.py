"""Notice scales that are infinite or NaN, in blocks that are being read anyway."""

import threading

import numpy as np

from .digests import Bytes
from .errors import warn
from .ggml_types import GgmlType
from .manifest import Tensor


class ScaleWatch:
    """Any thread can show it blocks, in any order. It warns once for each tensor."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: dict[str, tuple[int, Tensor]] = {}
        self._reported: set[str] = set()

    def look(self, tensor: Tensor, start: int, blocks: Bytes) -> None:
        """`blocks` are the source tensor's bytes from `start` on."""
        if (bad := first_bad_scale(tensor.type, blocks)) is None:
            return
        block = start // tensor.type.block_bytes + bad
        with self._lock:
            earlier = self._found.get(tensor.name)
            if tensor.name not in self._reported and (earlier is None or block < earlier[0]):
                self._found[tensor.name] = block, tensor

    def report(self) -> None:
        with self._lock:
            found, self._found = self._found, {}
            self._reported.update(found)
        for block, tensor in sorted(found.values(), key=lambda f: (f[1].file, f[1].offset)):
            expert, row = divmod(block // tensor.blocks, tensor.rows)
            where = f"row {row}" + (f" of expert {expert}" if len(tensor.shape) > 2 else "")
            warn(f"tensor {tensor.name!r} has a scale that is not finite, first in {where}")


def first_bad_scale(kind: GgmlType, blocks: Bytes) -> int | None:
    """The index of the first block with an infinite or NaN scale."""
    step, exponent = kind.block_bytes, 0x7C
    flat = blocks.reshape(-1)
    high_bytes = [flat[offset + 1 :: step] for offset in kind.scale_offsets]
    if kind.name == "IQ1_M":
        # Its one scale is spread over the top nibbles of the block's last four words.
        high_bytes = [(flat[55::step] & 0xF0 | flat[53::step] >> 4).view(np.uint8)]
    found = [int(bad.argmax()) for high in high_bytes if (bad := high & exponent == exponent).any()]
    return min(found, default=None)
