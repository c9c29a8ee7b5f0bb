"""What has a recurrent state: short convolutions, and the gated delta net."""

from abc import ABC, abstractmethod

import numpy as np

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.recorder import Recorder, Tokens
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import DeltaNetConfig, ShortConvConfig
from qpack.loaders.operators.activations import Activation
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.batch import Batch
from qpack.loaders.operators.elementwise import GatedNormalize, Norm, Pointwise
from qpack.loaders.operators.matmul import Linear
from qpack.loaders.operators.recurrent import Conv, DeltaRule
from .mixer import Mixer


def conv_weights(tensors: Tensors, name: str, taps: int) -> Floats:
    """Shaped [tap, channel], where the file has a row for each channel."""
    return tensors.values(name).reshape(-1, taps).T.copy()


class Recurrence(ABC):
    """Takes in `input_size` numbers for each token, from which its states can be rebuilt."""

    def __init__(self, input_size: int, layout: CacheLayout) -> None:
        self._saved_columns = layout.add_recurrent_input(input_size)

    def take_in(self, step: Recorder, tokens: Tokens, product: Floats) -> Floats:
        """Record that, and give the result. It may overwrite the product."""
        if tokens.saved_inputs is not None:
            step.add(Pointwise(product, tokens.saved_inputs[:, self._saved_columns]))
        return self._recur(step, tokens.batch, product)

    def replay(self, step: Recorder, batch: Batch, saved_inputs: Floats) -> None:
        """Record taking in again the tokens whose inputs an earlier step has saved."""
        self._recur(step, batch, step.copy(saved_inputs[:, self._saved_columns]))

    @abstractmethod
    def _recur(self, step: Recorder, batch: Batch, product: Floats) -> Floats: ...


class Convolution(Recurrence):
    """One that is no mixer. With `dynamic_heads`, its input ends with each head's own weights."""

    def __init__(
        self,
        weights: Floats,
        layout: CacheLayout,
        activation: Activation | None = None,
        scale: float = 1.0,
        dynamic_heads: int = 0,
    ) -> None:
        taps, channels = weights.shape
        super().__init__(channels + dynamic_heads * taps, layout)
        self._weights = weights
        self._activation = activation
        self._scale = scale
        self._state = layout.add_state(Conv.state_size(taps, channels))

    def _recur(self, step: Recorder, batch: Batch, product: Floats) -> Floats:
        taps, channels = self._weights.shape
        x, rest = np.split(product, [channels], 1)
        dynamic = rest.reshape(len(x), -1, taps) if rest.size else None
        out = step.buffer(*x.shape)
        step.add(
            Conv(batch, self._state, x, self._weights, out, self._activation, self._scale, dynamic)
        )
        return out


def residual_convolution(
    tensors: Tensors, name: str, layout: CacheLayout, dynamic_heads: int = 0
) -> Convolution:
    """Inkling's, which adds its input, and divides by the root of the number of terms."""
    taps = tensors.weights[f"{tensors.prefix}{name}.weight"].shape[-1]
    weights = conv_weights(tensors, f"{name}.weight", taps)
    weights[-1] += 1
    terms = 2 * taps + 1 if dynamic_heads else taps + 1
    return Convolution(weights, layout, scale=terms**-0.5, dynamic_heads=dynamic_heads)


class RecurrentMixer(Recurrence, Mixer):
    """One product gives all that its states take in."""

    def __init__(self, projection: Linear, layout: CacheLayout) -> None:
        super().__init__(projection.output_size(), layout)
        self._input = projection

    def mix(self, step: Recorder, tokens: Tokens, hidden: Floats, norm: Norm | None) -> Floats:
        return self.take_in(step, tokens, step.project(self._input, hidden, norm))


class ShortConv(RecurrentMixer):
    def __init__(self, config: ShortConvConfig, tensors: Tensors, layout: CacheLayout) -> None:
        super().__init__(tensors.linear("shortconv.in_proj"), layout)
        self._weights = conv_weights(tensors, "shortconv.conv.weight", config.taps)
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
        self._conv_weights = conv_weights(tensors, "ssm_conv1d.weight", config.taps)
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
        step.add(GatedNormalize(out, self._norm, gate.reshape(out.shape), config.output_gate))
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
