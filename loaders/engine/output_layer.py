"""From the last hidden states to logits."""

import numpy as np

from qpack.loaders.models.model_config import ModelConfig
from qpack.loaders.operators.backend import OperatorBackend
from qpack.loaders.operators.base import Floats, Operator, Program
from qpack.loaders.operators.elementwise import Pointwise
from qpack.loaders.operators.matmul import Linear, Matmul
from qpack.loaders.operators.memory import buffer_dtype
from .recorder import Recorder
from .tensors import Tensors

# The most logits and rows that one matmul gives, which bound the memory for them.
_LOGITS_AT_ONCE = 1 << 23
_MOST_ROWS = 512


def output_tensors(config: ModelConfig) -> list[str]:
    """The names of the tensors that an `OutputLayer` needs."""
    own = [name for name in config.tensors if name.startswith("output.")]
    return own if "output.weight" in own else [*own, "token_embd.weight"]


def output_linear(tensors: Tensors) -> Linear:
    if tensors.present("output"):
        return tensors.linear("output")
    bias = tensors.optional_values("output.bias")
    return Linear(tensors.tied_output(), None if bias is None else bias[None])


def rows_at_once(config: ModelConfig) -> int:
    return min(max(1, _LOGITS_AT_ONCE // config.vocabulary), _MOST_ROWS)


class OutputLayer:
    def __init__(self, config: ModelConfig, tensors: Tensors, backend: OperatorBackend) -> None:
        self._config = config
        self._linear = output_linear(tensors)
        self._backend = backend
        self.rows_at_once = rows_at_once(config)
        self._logits = backend.memory.array(
            [self.rows_at_once, config.vocabulary], np.float32, "the logits"
        )
        # The matrix may have rows past the vocabulary, whose products are dropped.
        self._products = self._logits
        if (rows := self._linear.output_size()) > config.vocabulary:
            self._products = backend.memory.array(
                [self.rows_at_once, rows], np.float32, "the logits"
            )
        self._hidden = backend.memory.array(
            [self.rows_at_once, config.width], buffer_dtype(backend.dtype), "the logits"
        )
        dry_run = Recorder(None, backend.dtype)
        dry_run.add(Matmul(self._linear, self._hidden, self._products))
        self._scratch = backend.memory.array([dry_run.peak_bytes], np.uint8, "an adapter's product")
        self._programs: dict[int, Program] = {}

    def logits(self, hidden: Floats) -> Floats:
        """A new array, shaped [token, vocabulary]."""
        logits = np.empty((len(hidden), self._config.vocabulary), np.float32)
        for start in range(0, len(hidden), self.rows_at_once):
            count = min(self.rows_at_once, len(hidden) - start)
            self._backend.memory.write(self._hidden[:count], hidden[start : start + count])
            if count not in self._programs:
                operators, _ = self.record(self._hidden[:count])
                self._programs[count] = self._backend.prepare(operators, count)
            self._programs[count].run()
            logits[start : start + count] = self._backend.memory.read(self._logits[:count])
        return logits

    def record(self, hidden: Floats) -> tuple[list[Operator], Floats]:
        """The operators for a buffer of at most `rows_at_once`, and the buffer of their logits."""
        out = self._logits[: len(hidden)]
        products = self._products[: len(hidden)]
        cap = self._config.logit_cap
        scale = self._config.logit_scale / (cap or 1)
        step = Recorder(self._scratch, self._backend.dtype)
        step.add(Matmul(self._linear, hidden, products, scale=scale))
        if cap or products.shape != out.shape:
            kept = products[:, : out.shape[1]]
            step.add(Pointwise(kept, out, "tanh" if cap else None, scale=cap or 1))
        return step.operators, out
