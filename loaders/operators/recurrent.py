"""The operators that keep a recurrent state, `offset` numbers into their sequence's states."""

import math
from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.sizes import round_up
from .activations import Activation, activate
from .base import Floats, Ids, Operator
from .batch import Batch, Run
from .memory import host_bytes

# The delta rule's kernels take a state's columns in slices of up to this many.
STATE_COLUMNS = 32


@dataclass(frozen=True, eq=False)
class Conv(Operator):
    """A causal convolution of each channel, and then an activation. `out` is not `x`.

    `weights` is shaped [tap, channel], oldest first. The state has the inputs before this step's.
    """

    batch: Batch
    offset: int
    x: Floats
    weights: Floats
    out: Floats
    activation: Activation | None = None

    @staticmethod
    def state_size(taps: int, channels: int) -> int:
        return (taps - 1) * channels

    def run_in_numpy(self) -> None:
        taps, channels = self.weights.shape
        for run in self.batch.runs:
            state = _states_of(run)[self.offset :][: self.state_size(taps, channels)]
            x = self.x[run.rows]
            inputs = np.concatenate([state.reshape(-1, channels), x])
            terms = [inputs[tap : tap + len(x)] * self.weights[tap] for tap in range(taps)]
            self.out[run.rows] = activate(self.activation, np.sum(terms, 0))
            state[...] = inputs[len(x) :].ravel()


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
            state = _states_of(run)[self.offset :][: heads * size * size]
            state = state.reshape(heads, size, size)
            for token in range(run.rows.start, run.rows.stop):
                state *= decays[token, :, None, None]
                recalled = np.einsum("hk,hkv->hv", keys[token], state)
                change = (self.values[token] - recalled) * shares[token, :, None]
                state += keys[token, :, :, None] * change[:, None]
                self.out[token] = np.einsum("hk,hkv->hv", queries[token], state)

    def _unit(self, heads: Floats) -> Floats:
        unit: Floats = heads / np.sqrt((heads * heads).sum(-1, keepdims=True) + self.epsilon)
        return unit[:, self.key_heads]


def _states_of(run: Run) -> Floats:
    return host_bytes(run.memory.states).view(np.float32)
