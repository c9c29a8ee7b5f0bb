"""Builds the mixer that a layer's configuration describes."""

from collections.abc import Callable

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.rope import Rope
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import (
    AttentionConfig,
    DeltaNetConfig,
    LatentAttentionConfig,
    MixerConfig,
    RopeConfig,
    ShortConvConfig,
)
from .attention import Attention, LatentAttention
from .mixer import Mixer
from .recurrent import DeltaNet, ShortConv


def build_mixer(
    config: MixerConfig,
    index: int,
    tensors: Tensors,
    rope_of: Callable[[RopeConfig], Rope],
    layout: CacheLayout,
) -> Mixer:
    match config:
        case AttentionConfig():
            rope = None if config.rope is None else rope_of(config.rope)
            return Attention(config, tensors, rope, layout, index)
        case LatentAttentionConfig():
            return LatentAttention(config, tensors, rope_of(config.rope), layout, index)
        case ShortConvConfig():
            return ShortConv(config, tensors, layout)
        case DeltaNetConfig():
            return DeltaNet(config, tensors, layout)
    raise TypeError(f"{type(config).__name__} needs a decoder of its own")
