"""Launch the kernel that applies RoPE, and writes keys and values to the KV cache."""

from dataclasses import dataclass

from qpack.loaders.gpu.catalog import ROTATE_AND_CACHE, WARP
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .arguments import DTYPE_CODES, ROTARY, struct


@dataclass(frozen=True)
class Heads:
    """The attention heads' counts and size, and the `epsilon` of their Q and K norms.

    `interleaved` means that RoPE rotates adjacent elements together, as in a Llama GGUF.
    """

    queries: int
    keys: int
    size: int
    interleaved: bool
    epsilon: float


def rotate_and_cache(
    stream: Stream,
    heads: Heads,
    norms: tuple[int, int],
    qkv: Array2D,
    angles: Array2D,
    position: Array2D,
    queries: Array2D,
    cache: Array2D,
) -> None:
    arguments = struct(
        ROTARY,
        qkv=qkv.address,
        angles=angles.address,
        norms=norms,
        first_position=position.address,
        queries=queries.address,
        cache=cache.address,
        heads=heads.queries,
        kv_heads=heads.keys,
        size=heads.size,
        capacity=cache.rows // (2 * heads.keys),
        interleaved=heads.interleaved,
        dtype=DTYPE_CODES[qkv.dtype],
        epsilon=heads.epsilon,
    )
    grid = (qkv.rows, heads.queries + 2 * heads.keys, 1)
    stream.launch(ROTATE_AND_CACHE, grid, (WARP, 1, 1), arguments)
