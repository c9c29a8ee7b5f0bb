"""The memory of one layer's KV cache, as kernels/attention.h lays it out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.sizes import ceil_div, round_up

# PAGE_TOKENS and LINE in attention.h.
_PAGE_TOKENS, _LINE = 128, 16


def empty_kv_cache(positions: int, key_heads: int, head_size: int, dtype: str) -> NDArray[Any]:
    """Its first axis counts pages of positions, so a longer cache starts with a shorter one."""
    page = 2 * _PAGE_TOKENS * round_up(head_size, _LINE)
    return np.zeros((ceil_div(positions, _PAGE_TOKENS), key_heads, page), dtype)
