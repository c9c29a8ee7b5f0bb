"""Prefill and decode tokens a second, from the loop that `qpack.LLM` runs."""

import statistics
import time
from typing import NamedTuple

from qpack.format_spec.gguf.tensor_roles import is_only_looked_up
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.engine.engine import Engine
from qpack.loaders.models.model_config import AttentionResiduals, ModelConfig
from qpack.loaders.operators.batch import STATE_ITEM_BYTES

# A prompt that takes longer than this is timed only once.
_LONG_SECONDS = 8
_WARM_UP_TOKENS = 32


class Rates(NamedTuple):
    """Tokens a second, as medians of `runs`."""

    prefill: float
    decode: float
    runs: int


def measure(runner: Runner, vocabulary: int, length: int, tokens: int, most_runs: int = 3) -> Rates:
    """Time a prompt of `length` tokens, and decoding `tokens` more after it, with no drafts."""
    prompt = [index % vocabulary for index in range(length)]
    # This starts a CPU's threads, and touches the weights' pages. A GPU has other kernels to
    # compile for each length, and captures its graph.
    warm_up = prompt if runner.weights.report.arch else prompt[:_WARM_UP_TOKENS]
    list(runner.generate(Request(warm_up, 1 + min(tokens, 2))))
    prefills: list[float] = []
    replies: list[float] = []
    while not prefills or (len(prefills) < most_runs and prefills[0] < _LONG_SECONDS):
        steps = runner.generate(Request(prompt, 1 + tokens))
        started = time.perf_counter()
        next(steps)
        prefilled = time.perf_counter()
        list(steps)
        prefills.append(prefilled - started)
        replies.append(time.perf_counter() - prefilled)
    decode_rate = tokens / statistics.median(replies) if tokens else 0.0
    return Rates(length / statistics.median(prefills), decode_rate, len(prefills))


def bytes_for_a_token(engine: Engine, position: int) -> int:
    """The bytes that decoding one token reads: the matrices that it uses, and its caches."""
    weights = engine.tensors.weights
    routing = engine.config.routing
    layout = engine.cache_layout
    total = layout.kv_bytes_read(position) + layout.state_size * STATE_ITEM_BYTES
    for name, weight in weights.items():
        if len(weight.shape) == 1 or is_only_looked_up(name, weights):
            continue
        read = weight.nbytes
        if routing and "_exps." in name:
            read = read * routing.chosen // weight.shape[0]
        total += read * _uses_in_a_step(name, engine.config)
    return total


def _uses_in_a_step(name: str, config: ModelConfig) -> int:
    residuals = config.residuals
    if not isinstance(residuals, AttentionResiduals):
        return 1
    looped = tuple(f"blk.{layer}." for layer in residuals.looped_layers)
    return residuals.passes if name.startswith(looped) else 1
