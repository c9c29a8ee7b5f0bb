"""Launch attention over the paged KV cache: split among thread blocks, or in tiles."""

from qpack.format_spec.base.sizes import ceil_div, round_up
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.catalog import SplitAttentionKernel, TiledAttentionKernel
from qpack.loaders.gpu.runtime.device import NoKernelError
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.operators.attention import Attend
from qpack.loaders.operators.batch import HEAD_MULTIPLE, KvLayer
from . import operator_structs as structs
from .arguments import StructArgument, struct
from .operators import Launch

# More queries would not leave their sums in registers.
_MOST_QUERIES = 8
# A thread block waits for its loads, so a multiprocessor needs a second one to stay busy.
_BLOCKS_FOR_EACH_MULTIPROCESSOR = 2
# With fewer positions, a split would write more than it reads.
_LEAST_POSITIONS = 32
_LARGEST_HEAD = 1024


def split_kernel(attend: Attend) -> SplitAttentionKernel:
    sizes = _padded_sizes(attend.cache)
    if max(sizes) > _LARGEST_HEAD:
        raise NoKernelError(f"attention's kernels take heads of at most {_LARGEST_HEAD:,}")
    group = _group(attend)
    queries = ceil_div(group, ceil_div(group, _MOST_QUERIES))
    return catalog.split_attention_kernel(attend.cache.dtype, *sizes, queries, _is_biased(attend))


def tiled_kernel(attend: Attend) -> TiledAttentionKernel | None:
    sizes = _padded_sizes(attend.cache)
    return catalog.tiled_attention_kernel(attend.cache.dtype, *sizes, _is_biased(attend))


def splits_for(attend: Attend, multiprocessors: int, context: int) -> int:
    """How many thread blocks share a token's positions. It does not depend on their number."""
    blocks = attend.batch.size * _blocks_for_heads(attend)
    wanted = ceil_div(_BLOCKS_FOR_EACH_MULTIPROCESSOR * multiprocessors, blocks)
    return min(wanted, ceil_div(min(attend.cache.window or context, context), _LEAST_POSITIONS))


def partial_bytes(attend: Attend, splits: int) -> int:
    """The memory in which the splits leave their results."""
    tokens, heads, size = map(int, attend.out.shape)
    return 4 * tokens * heads * splits * (size + 2)


def split_launches(memory: GpuMemory, attend: Attend, splits: int, partial: int) -> list[Launch]:
    """`partial` is the address of `partial_bytes`, unless there is only one split."""
    tokens, heads, size = attend.out.shape
    task = _task(memory, attend, splits, partial)
    grid = (splits, tokens, _blocks_for_heads(attend))
    first = Launch(split_kernel(attend), grid, catalog.ATTENTION_THREADS, task)
    if splits == 1:
        return [first]
    return [first, Launch(catalog.MERGE_SPLITS, (tokens, heads, 1), size, task)]


def tiled_launch(memory: GpuMemory, attend: Attend, kernel: TiledAttentionKernel) -> Launch:
    blocks = ceil_div(attend.batch.size * _group(attend), catalog.ATTENTION_ROWS)
    grid = (blocks, attend.cache.heads, 1)
    return Launch(kernel, grid, kernel.threads, _task(memory, attend, 1, 0), kernel.shared_bytes)


def _task(memory: GpuMemory, attend: Attend, splits: int, partial: int) -> StructArgument:
    return struct(
        structs.ATTEND,
        batch=structs.batch_fields(memory, attend.batch),
        cache=structs.layer_fields(attend.cache),
        queries=structs.view_fields(memory, attend.queries),
        out=structs.view_fields(memory, attend.out),
        sinks=structs.view_fields(memory, attend.token_sinks),
        relative_queries=structs.view_fields(memory, attend.relative_queries),
        relative_keys=memory.address(attend.relative_keys),
        relative_extent=attend.relative_extent,
        block_mask=memory.address(attend.block_mask),
        mask_words=structs.mask_words(attend.block_mask),
        block_tokens=attend.block_tokens,
        partial=partial,
        group=_group(attend),
        splits=splits,
        scale=attend.scale,
        cap=attend.score_cap or 0,
    )


def _padded_sizes(layer: KvLayer) -> tuple[int, int]:
    return round_up(layer.key_size, HEAD_MULTIPLE), round_up(layer.value_size, HEAD_MULTIPLE)


def _is_biased(attend: Attend) -> bool:
    return attend.relative_keys is not None or attend.block_mask is not None


def _group(attend: Attend) -> int:
    return int(attend.queries.shape[1]) // attend.cache.heads


def _blocks_for_heads(attend: Attend) -> int:
    return attend.cache.heads * ceil_div(_group(attend), _MOST_QUERIES)
