"""The mixers that have a recurrent state: LFM2's short convolution, and the gated delta net."""

from abc import abstractmethod

import numpy as np

from qpack.loaders.models.model_config import DeltaNetConfig, ShortConvConfig
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.batch import Batch
from qpack.loaders.operators.elementwise import GatedNormalize, Norm, Pointwise
from qpack.loaders.operators.matmul import Linear
from qpack.loaders.operators.recurrent import Conv, DeltaRule
from .caches import CacheLayout
from .mixer import Mixer
from .recorder import Recorder, Tokens
from .tensors import Tensors


def _conv_weights(tensors: Tensors, name: str, taps: int) -> Floats:
    """Shaped [tap, channel], where the file has a row for each channel."""
    return tensors.values(name).reshape(-1, taps).T.copy()


class RecurrentMixer(Mixer):
    """One product gives all that its states take in, so they can be rebuilt from that alone."""

    def __init__(self, projection: Linear, layout: CacheLayout) -> None:
        self._input = projection
        self._saved_columns = layout.add_recurrent_input(projection.output_size())

    def mix(self, step: Recorder, tokens: Tokens, hidden: Floats, norm: Norm) -> Floats:
        product = step.project(self._input, hidden, norm)
        if tokens.saved_inputs is not None:
            step.add(Pointwise(product, tokens.saved_inputs[:, self._saved_columns]))
        return self._recur(step, tokens.batch, product)

    def replay(self, step: Recorder, batch: Batch, saved_inputs: Floats) -> None:
        """Record taking in again the tokens whose inputs an earlier step has saved."""
        self._recur(step, batch, step.copy(saved_inputs[:, self._saved_columns]))

    @abstractmethod
    def _recur(self, step: Recorder, batch: Batch, product: Floats) -> Floats:
        """The rest of `mix`. It may overwrite the product."""


class ShortConv(RecurrentMixer):
    def __init__(self, config: ShortConvConfig, tensors: Tensors, layout: CacheLayout) -> None:
        super().__init__(tensors.linear("shortconv.in_proj"), layout)
        self._weights = _conv_weights(tensors, "shortconv.conv.weight", config.taps)
        self._state = layout.add_state(Conv.state_size(*self._weights.shape))
        self.output = tensors.linear("shortconv.out_proj")

    def _recur(self, step: Recorder, batch: Batch, product: Floats) -> Floats:
        input_gate, output_gate, x = np.split(product, 3, 1)
        step.add(Pointwise(x, x, factor=input_gate))
        out = step.buffer(*x.shape)
        step.add(Conv(batch, self._state, x, self._weights, out))
        step.add(Pointwise(out, out, factor=output_gate))
        return out


class DeltaNet(RecurrentMixer):
    """One product gives Q, K, V, the output's gate Z, beta and alpha, however a file splits it."""

    def __init__(self, config: DeltaNetConfig, tensors: Tensors, layout: CacheLayout) -> None:
        self._config = config
        qkvz = tensors.present("ssm_in", "attn_qkv_gate", "attn_qkv", "attn_gate")
        beta_alpha = tensors.present("ssm_ba", "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        super().__init__(tensors.linear(*qkvz, *beta_alpha), layout)
        # In these two, the rows of each key head are together.
        self._has_qkvz_by_key_head = "ssm_in" in qkvz
        self._has_beta_alpha_by_key_head = "ssm_ba" in beta_alpha
        self._conv_weights = _conv_weights(tensors, "ssm_conv1d.weight", config.taps)
        self._a = tensors.values("ssm_a")
        self._dt_bias = tensors.values("ssm_dt.bias")
        self._norm = tensors.norm("ssm_norm")
        self.output = tensors.linear("ssm_out")
        heads = np.arange(config.value_heads, dtype=np.int64)
        group = config.value_heads // config.key_heads
        self._key_heads = heads % config.key_heads if config.is_round_robin else heads // group
        self._conv_state = layout.add_state(Conv.state_size(*self._conv_weights.shape))
        self._state = layout.add_state(DeltaRule.state_size(config.value_heads, config.head_size))

    def _recur(self, step: Recorder, batch: Batch, product: Floats) -> Floats:
        config = self._config
        count = len(product)
        key_size = config.key_heads * config.head_size
        value_size = config.value_heads * config.head_size
        qkvz, beta_alpha = np.split(product, [-2 * config.value_heads], 1)
        if self._has_qkvz_by_key_head:
            qkvz = self._ungroup(step, qkvz, [key_size, key_size, value_size, value_size])
        if self._has_beta_alpha_by_key_head:
            beta_alpha = self._ungroup(step, beta_alpha, [config.value_heads] * 2)
        beta, alpha = np.split(beta_alpha, 2, 1)
        qkv, gate = np.split(qkvz, [-value_size], 1)
        convolved = step.buffer(*qkv.shape)
        step.add(Conv(batch, self._conv_state, qkv, self._conv_weights, convolved, "silu"))
        heads = convolved.reshape(count, -1, config.head_size)
        queries, keys, values = np.split(heads, [config.key_heads, 2 * config.key_heads], 1)
        out = step.buffer(*values.shape)
        step.add(
            DeltaRule(
                batch,
                self._state,
                queries,
                keys,
                values,
                beta,
                alpha,
                self._a,
                self._dt_bias,
                self._key_heads,
                self._norm.epsilon,
                out,
            )
        )
        step.add(GatedNormalize(out, self._norm, gate.reshape(out.shape)))
        return out.reshape(count, value_size)

    def _ungroup(self, step: Recorder, grouped: Floats, sizes: list[int]) -> Floats:
        """From each key head's share of every part in turn, to one whole part after another."""
        by_head = (len(grouped), self._config.key_heads, -1)
        cuts = np.cumsum(sizes[:-1])
        out = step.buffer(*grouped.shape)
        shares = np.split(grouped.reshape(by_head), cuts // self._config.key_heads, 2)
        for share, part in zip(shares, np.split(out, cuts, 1), strict=True):
            step.add(Pointwise(share, part.reshape(by_head)))
        return out
