"""Builds the decoder and the MTP layer for a model's kind of residual connections."""

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.decoder import Decoder, PlainDecoder
from qpack.loaders.engine.mtp import MtpLayer, PlainMtpLayer
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import (
    AttentionResiduals,
    HyperConnections,
    MixerConfig,
    ModelConfig,
)
from .attention_residuals import AttentionResidualDecoder
from .hyper_connections import HyperConnectionDecoder, HyperConnectionMtpLayer


def build_decoder(
    config: ModelConfig, tensors: Tensors, context: int, layout: CacheLayout
) -> Decoder:
    match config.residuals:
        case HyperConnections():
            return HyperConnectionDecoder(config, config.residuals, tensors, context, layout)
        case AttentionResiduals():
            return AttentionResidualDecoder(config, config.residuals, tensors, layout)
    return PlainDecoder(config, tensors, context, layout)


def build_mtp_layer(
    config: ModelConfig, mixer: MixerConfig, tensors: Tensors, context: int, layout: CacheLayout
) -> MtpLayer:
    if isinstance(config.residuals, HyperConnections):
        return HyperConnectionMtpLayer(config, config.residuals, mixer, tensors, context, layout)
    return PlainMtpLayer(config, mixer, tensors, context, layout)
