"""qpack's decode attention kernel, on torch tensors."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from qpack.loaders.core.arrays import Arrays, name_of
from qpack.loaders.gpu.catalog import MERGE_ATTENTION
from qpack.loaders.gpu.checks.self_test import self_tests
from qpack.loaders.gpu.launch.attention import DecodeAttention, KeysOrValues
from qpack.loaders.gpu.matmul.call import Call
from qpack.loaders.gpu.runtime.device import Array2D, Device


@dataclass(frozen=True)
class LivePositions:
    """What a new token attends to: the last `window` positions up to its own `position`."""

    gpu: Device
    position: Tensor
    window: int | None


def attend_to_live(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    live: LivePositions,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """For queries [head, size], over keys and values [KV head, slot, size] of any strides.

    Gives None if the kernel does not take these arrays, or has failed its self-test.
    """
    if any(one.stride(-1) != 1 for one in (queries, keys, values)):
        return None
    gpu, arrays = live.gpu, live.gpu.arrays(torch=True)
    with Call(gpu, arrays, lambda: None) as call:
        task = DecodeAttention(
            _strided(arrays, queries),
            KeysOrValues(_strided(arrays, keys), len(keys), keys.stride(0)),
            KeysOrValues(_strided(arrays, values), len(values), values.stride(0)),
            position=call.readable(live.position),
            scale=scale,
            window=live.window,
            cap=cap,
            sinks=None if sinks is None else call.readable(sinks),
        )
        if not (
            task.is_supported and all(map(self_tests(gpu).trusts, (task.kernel, MERGE_ATTENTION)))
        ):
            return None
        out, target = call.result(len(queries), values.shape[-1], task.queries.dtype)
        partial = call.temporary(*task.partial_shape(gpu.multiprocessors), "float32")
        task.launch(call.stream, partial, target)
        return cast(Tensor, out)


def _strided(arrays: Arrays, tensor: Tensor) -> Array2D:
    """Its last two dimensions. The address is asked of a flat view of all that it spans."""
    span = 1 + sum(
        (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    address = arrays.address(tensor.as_strided([span], [1]))
    return Array2D(
        address, name_of(tensor.dtype), tensor.shape[-2], tensor.shape[-1], tensor.stride(-2)
    )
