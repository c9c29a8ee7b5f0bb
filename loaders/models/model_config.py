"""`ModelConfig`: all that the engine needs to know of a model, beside its tensors."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from qpack.loaders.core.backend import RoutingRule


@dataclass(frozen=True)
class Yarn:
    """YaRN interpolates the pairs that turn under `beta_slow` times in the original context.

    It keeps those that turn over `beta_fast` times, and blends those between.
    """

    beta_fast: float
    beta_slow: float
    truncates: bool


@dataclass(frozen=True)
class RopeConfig:
    """RoPE on `dimensions` of each head. Its cosines and sines are multiplied by `magnitude`.

    Frequencies are divided by `factor`, all of them or as `yarn` says, and each by its own of any
    `divisors`. LongRoPE takes `long_divisors` instead, in a context past the original one.
    """

    dimensions: int
    is_interleaved: bool
    base: float
    magnitude: float
    original_context: int
    factor: float = 1.0
    yarn: Yarn | None = None
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()


@dataclass(frozen=True)
class IndexerConfig:
    """A token attends to the `kept_blocks` whole blocks that score best, and to its own."""

    head_size: int
    block_tokens: int
    kept_blocks: int


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: RopeConfig | None
    window: int | None
    score_cap: float | None
    # Llama 4's scaling of queries, which grows with each multiple of the original context.
    temperature: float
    # Whether attention has an output gate, whose rows follow each head's query.
    is_gated: bool
    normalizes_values: bool
    # The earlier layer whose KV cache this one reads, if it has none of its own.
    shares_cache_of: int | None
    indexer: IndexerConfig | None


@dataclass(frozen=True)
class LogScaling:
    """Queries are multiplied by 1 + alpha * log(length / floor), in a text longer than `floor`."""

    floor: int
    alpha: float


@dataclass(frozen=True)
class RelativeAttentionConfig:
    """Queries and keys are no longer than `clip`, and relative queries than `relative_clip`."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    relative_size: int
    clip: float
    relative_clip: float
    log_scaling: LogScaling | None


@dataclass(frozen=True)
class LatentAttentionConfig:
    """A head's key has `nope_size` dimensions from the latent, and then RoPE's, which all share."""

    heads: int
    latent_size: int
    nope_size: int
    value_size: int
    scale: float
    rope: RopeConfig


@dataclass(frozen=True)
class ShortConvConfig:
    taps: int


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    head_size: int
    taps: int
    # Whether value heads take the key heads in turn (0, 1, 0, 1), and not in groups (0, 0, 1, 1).
    is_round_robin: bool
    output_gate: Literal["silu", "sigmoid"]


MixerConfig: TypeAlias = (
    AttentionConfig
    | LatentAttentionConfig
    | RelativeAttentionConfig
    | ShortConvConfig
    | DeltaNetConfig
)


@dataclass(frozen=True)
class NgramConfig:
    """A hash of each token's n-grams picks a row for each head, among that head's own of the table.

    There is a multiplier for each token of the longest n-gram. The rows join before `layer`.
    """

    layer: int
    multipliers: tuple[int, ...]
    head_offsets: tuple[int, ...]
    head_rows: tuple[int, ...]
    end_token: int
    taps: int


@dataclass(frozen=True)
class HyperConnections:
    streams: int
    ngrams: NgramConfig | None


@dataclass(frozen=True)
class AttentionResiduals:
    """The `looped_layers`, which are whole blocks, run `passes` times."""

    block_layers: int
    looped_layers: range = range(0)
    passes: int = 1


@dataclass(frozen=True)
class GateCaps:
    """An expert's gate and its up projection are soft-capped at these."""

    gate: float
    up: float


@dataclass(frozen=True)
class ModelConfig:
    """Which norms, biases and feed-forwards a layer has is told by its `tensors`, as in llama.cpp.

    Those are the GGUF names of all tensors that the model uses, with their shapes checked.
    """

    architecture: str
    tensors: tuple[str, ...]
    vocabulary: int
    width: int
    context: int
    mixers: tuple[MixerConfig, ...]
    norm_epsilon: float
    activation: Literal["silu", "gelu_tanh"]
    # Whether the MLP is gated, as in SwiGLU: the gate's rows then precede the up projection's.
    is_gated: bool
    routing: RoutingRule | None
    # The activation of each expert's gate projection. The router is described by `routing`.
    expert_gate: Literal["silu", "gelu_tanh", "swiglu_oai"]
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    # The size of the embedding that each layer has for itself, as in Gemma 4, or 0.
    layer_embedding_size: int
    # How the layers are connected, unless each simply adds to the hidden state.
    residuals: HyperConnections | AttentionResiduals | None
    expert_caps: GateCaps | None
    # A router divides its weights by their sum, or by this if that is less.
    least_routing_sum: float
