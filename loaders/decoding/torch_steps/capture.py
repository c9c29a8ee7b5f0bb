"""Captures a decode step as a CUDA graph, after checking that it can be captured."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qpack.format_spec.base.errors import warn

# Operators that copy values to the host, or build a tensor from Python values.
THROUGH_THE_HOST = {
    "item", "is_nonzero", "_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select",
    "bincount", "_unique2", "lift_fresh",
}  # fmt: skip
# More than the activations of any model's decode step.
_ROOM_FOR_A_GRAPH = 512 << 20


class HostCrossings(TorchDispatchMode):
    """Records operators that move values between GPU and host, which a CUDA graph cannot do."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op._opname
        tensors = [one for one in tree_leaves((args, kwargs, result)) if torch.is_tensor(one)]
        # Outside a copy, a scalar on the host is just a kernel's argument.
        is_copy = name in ("to", "_to_copy", "copy_")
        is_mixed = any(not one.is_cuda and (one.ndim or is_copy) for one in tensors)
        picks_by_mask = name == "index" and any(one.dtype == torch.bool for one in tensors[1:-1])
        if any(one.is_cuda for one in tensors) and (
            name in THROUGH_THE_HOST or is_mixed or picks_by_mask
        ):
            self.names.append(name)
        return result


class Capturer:
    """Captures one decoder's graphs, of which only the latest is ever replayed.

    torch caches memory by stream and by graph pool, so all captures share one of each.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # A pool lasts only as long as some graph uses it.
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(
        self, step: Callable[[], None], model_name: str | None
    ) -> torch.cuda.CUDAGraph | None:
        """Run `step` once as a warm-up, to compile its kernels, and then capture it.

        Given `model_name`, it checks the warm-up for host transfers, and on finding one warns and
        returns None, since a failed capture can leave torch unusable.
        """
        with torch.cuda.device(self._device):
            crossings = HostCrossings()
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    with crossings if model_name else nullcontext():
                        step()
                    if not crossings.names:
                        return self._record(step)
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
        warn(
            f"{model_name} runs without a CUDA graph, and so more slowly: "
            f"its step waits for the host, in torch's {crossings.names[0]!r}"
        )
        return None

    def _record(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # During a capture torch cannot free its idle memory, such as an old KV cache. Freeing it
        # waits for the whole GPU, so that is done only if the graph might not fit otherwise.
        if torch.cuda.mem_get_info()[0] < _ROOM_FOR_A_GRAPH:
            torch.cuda.empty_cache()
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        # Other threads may be using the GPU, and `torch.cuda.graph` would wait for them.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
        self._latest = graph
        return graph
