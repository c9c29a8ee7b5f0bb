"""Time work on a GPU with events around replays of a CUDA graph."""

import math
import statistics
from collections.abc import Callable

from qpack.loaders.gpu.runtime.device import Stream

_SAMPLES = 5
_SAMPLE_SECONDS = 0.004
_MAX_REPLAYS = 200


def time_graph(stream: Stream, enqueue: Callable[[], None]) -> float:
    """The seconds that the GPU needs for the work that `enqueue` puts on the stream."""
    import cupy

    from qpack.loaders.gpu.runtime.cupy_device import cupy_stream

    stream = cupy_stream(stream.handle)
    # Compiling and allocating cannot be captured, so they happen in this first run.
    enqueue()
    stream.synchronize()
    stream.begin_capture()
    try:
        enqueue()
    finally:
        graph = stream.end_capture()

    def replay(count: int) -> float:
        start = cupy.cuda.Event()
        end = cupy.cuda.Event()
        # One untimed replay keeps the GPU busy while the timed ones are being queued.
        graph.launch(stream)
        start.record(stream)
        for _ in range(count):
            graph.launch(stream)
        end.record(stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000 / count

    replays = min(_MAX_REPLAYS, math.ceil(_SAMPLE_SECONDS / max(replay(1), 1e-6)))
    return statistics.median(replay(replays) for _ in range(_SAMPLES))
