"""Prefill and decode tokens a second, from the loop that `qpack.LLM` runs."""

import statistics
import time

from qpack.format_spec.gguf.tensor_roles import is_only_looked_up
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.decoding.text_generator import Request
from qpack.loaders.engine.engine import Engine

_RUNS = 3
# A prompt that takes longer than this is timed only once.
_LONG_SECONDS = 8
_WARM_UP_TOKENS = 32
_STATE_ITEM_BYTES = 4


def measure(runner: Runner, vocabulary: int, length: int, tokens: int) -> tuple[float, float, int]:
    """The rates of a prompt and of the `tokens` after it, and how many runs they are medians of."""
    prompt = [index % vocabulary for index in range(length)]
    # This starts the threads, and touches the weights' pages.
    list(runner.generate(Request(prompt[:_WARM_UP_TOKENS], 2)))
    prefills: list[float] = []
    replies: list[float] = []
    while not prefills or (len(prefills) < _RUNS and prefills[0] < _LONG_SECONDS):
        steps = runner.generate(Request(prompt, 1 + tokens))
        started = time.perf_counter()
        next(steps)
        prefilled = time.perf_counter()
        list(steps)
        prefills.append(prefilled - started)
        replies.append(time.perf_counter() - prefilled)
    return length / statistics.median(prefills), tokens / statistics.median(replies), len(prefills)


def bytes_for_a_token(engine: Engine, position: int) -> int:
    """The bytes that decoding one token reads: the matrices that it uses, and its caches."""
    weights = engine.tensors.weights
    routing = engine.config.routing
    layout = engine.cache_layout
    total = layout.kv_bytes_read(position) + layout.state_size * _STATE_ITEM_BYTES
    for name, weight in weights.items():
        if len(weight.shape) == 1 or is_only_looked_up(name, weights):
            continue
        if routing and "_exps." in name:
            total += weight.nbytes * routing.chosen // weight.shape[0]
        else:
            total += weight.nbytes
    return total
