"""The operators that keep a recurrent state, `offset` numbers into their sequence's states."""

import math
from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.sizes import round_up
from .activations import Activation, activate
from .base import Floats, Ids, Operator
from .batch import STATE_ITEM_BYTES, Batch, Run

# The delta rule's kernels take a state's columns in slices of up to this many.
STATE_COLUMNS = 32


@dataclass(frozen=True, eq=False)
class Conv(Operator):
    """A causal convolution of each channel, times `scale`, and then an activation.

    `weights` is shaped [tap, channel], oldest first. The state has the inputs before this step's.
    `dynamic` is shaped [token, head, tap], newest first, and adds to the weights of each head's
    channels. `out` is not `x`.
    """

    batch: Batch
    offset: int
    x: Floats
    weights: Floats
    out: Floats
    activation: Activation | None = None
    scale: float = 1.0
    dynamic: Floats | None = None

    @staticmethod
    def state_size(taps: int, channels: int) -> int:
        return (taps - 1) * channels

    def run_in_numpy(self) -> None:
        taps, channels = self.weights.shape
        for run in self.batch.runs:
            state = _read_state(run, self.offset, self.state_size(taps, channels))
            x = self.x[run.rows]
            inputs = np.concatenate([state.reshape(-1, channels), x])
            weights = self.weights[:, None]
            if self.dynamic is not None:
                by_head = self.dynamic[run.rows].transpose(2, 0, 1)[::-1]
                weights = weights + by_head.repeat(channels // by_head.shape[2], -1)
            terms = [inputs[tap : tap + len(x)] * weights[tap] for tap in range(taps)]
            self.out[run.rows] = activate(self.activation, np.sum(terms, 0) * self.scale)
            _write_state(run, self.offset, inputs[len(x) :])


@dataclass(frozen=True, eq=False)
class DeltaRule(Operator):
    """The gated delta rule. Each value head has a square state, which maps keys to values.

    For each token, the state decays by exp(a * softplus(alpha + dt_bias)), and then moves its value
    for the key a share sigmoid(beta) of the way to the token's. `out` is its value for the query.
    Queries and keys are scaled to unit length first, and value head `h` takes `key_heads[h]`.
    """

    batch: Batch
    offset: int
    queries: Floats
    keys: Floats
    values: Floats
    beta: Floats
    alpha: Floats
    a: Floats
    dt_bias: Floats
    key_heads: Ids
    epsilon: float
    out: Floats

    @staticmethod
    def state_size(heads: int, size: int) -> int:
        return heads * size * round_up(size, STATE_COLUMNS)

    def run_in_numpy(self) -> None:
        _, heads, size = self.values.shape
        queries = self._unit(self.queries) / math.sqrt(size)
        keys = self._unit(self.keys)
        decays = np.exp(self.a * np.logaddexp(0, self.alpha + self.dt_bias))
        shares = activate("sigmoid", self.beta)
        for run in self.batch.runs:
            # As the kernels have it: [head, slice of the columns, row, column in the slice].
            stored = _read_state(run, self.offset, self.state_size(heads, size))
            slices = stored.reshape(heads, -1, size, STATE_COLUMNS)
            padded = np.concatenate(list(slices.swapaxes(0, 1)), -1)
            state = padded[..., :size]
            for token in range(run.rows.start, run.rows.stop):
                state *= decays[token, :, None, None]
                recalled = np.einsum("hk,hkv->hv", keys[token], state)
                change = (self.values[token] - recalled) * shares[token, :, None]
                state += keys[token, :, :, None] * change[:, None]
                self.out[token] = np.einsum("hk,hkv->hv", queries[token], state)
            _write_state(run, self.offset, np.stack(np.split(padded, slices.shape[1], -1), 1))

    def _unit(self, heads: Floats) -> Floats:
        unit: Floats = heads / np.sqrt((heads * heads).sum(-1, keepdims=True) + self.epsilon)
        return unit[:, self.key_heads]


def _read_state(run: Run, offset: int, size: int) -> Floats:
    state = run.memory.states.read(offset * STATE_ITEM_BYTES, size * STATE_ITEM_BYTES)
    return state.view(np.float32)


def _write_state(run: Run, offset: int, state: Floats) -> None:
    run.memory.states.write(np.ascontiguousarray(state), offset * STATE_ITEM_BYTES)
