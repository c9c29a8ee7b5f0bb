"""The memory that vLLM takes beside the weights, from a model's sizes alone."""

from collections import Counter
from dataclasses import dataclass

from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.models.architectures.hparams import Hparams
from qpack.loaders.models.describe import describe_mixer
from qpack.loaders.models.model_config import AttentionConfig, LatentAttentionConfig
from qpack.loaders.operators.batch import STATE_ITEM_BYTES, KvLayer

# Sampling sorts the logits, and keeps several copies of them.
_BYTES_FOR_A_LOGIT = 48


@dataclass(frozen=True)
class ServerSizes:
    """`dtype` is that of the activations and of the KV cache."""

    hparams: Hparams
    dtype: str = "float16"

    def cache_bytes(self, context: int, tokens: int, sequences: int) -> int:
        """The least KV cache that vLLM starts with, for steps of `tokens` from `sequences`.

        It holds one whole context. With recurrent layers it must also have a block for each
        sequence, and a block holds the states of as many layers as the rarest kind has.
        """
        layers = self.hparams.all_layers()
        states = [self._state_bytes(layer) for layer in layers]
        kv_bytes = sum(self._kv_bytes(layer, context, tokens) for layer in layers)
        rarest = min(Counter(layer.layer_type for layer in layers).values())
        return max(kv_bytes + sum(states), sequences * rarest * max(states))

    def step_bytes(self, tokens: int, sequences: int) -> int:
        """The activations of such a step. vLLM's attention keeps no scores in memory."""
        hparams = self.hparams
        layer_embeddings = hparams.settings.get("hidden_size_per_layer_input", 0)
        hidden = 6 * hparams["hidden_size"] + 3 * layer_embeddings * len(hparams.layers)
        temporaries = max(
            max(self._mixer_bytes(layer), self._mlp_bytes(layer)) for layer in hparams.all_layers()
        )
        logit_bytes = hparams["vocab_size"] * _BYTES_FOR_A_LOGIT
        return int(tokens * (hidden * self._item_bytes + temporaries) + sequences * logit_bytes)

    @property
    def _item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    def _kv_layer(self, layer: Hparams) -> KvLayer | None:
        """What vLLM caches for a layer. Of latent attention it always keeps only the latent."""
        mixer = describe_mixer(layer)
        if isinstance(mixer, LatentAttentionConfig):
            key_size = mixer.latent_size + mixer.rope.dimensions
            return KvLayer(1, key_size, mixer.latent_size, self.dtype, values_are_keys=True)
        if isinstance(mixer, AttentionConfig) and mixer.shares_cache_of is None:
            size = mixer.head_size
            return KvLayer(mixer.kv_heads, size, size, self.dtype, window=mixer.window)
        return None

    def _kv_bytes(self, layer: Hparams, context: int, step_tokens: int) -> int:
        cache = self._kv_layer(layer)
        if cache is None:
            return 0
        if cache.window is not None:
            context = min(context, cache.window + step_tokens)
        return context * cache.unpadded_token_bytes

    def _state_bytes(self, layer: Hparams) -> int:
        """Unlike qpack's engine, vLLM keeps a convolution's state in the activations' dtype."""
        if layer.layer_type == "linear_attention":
            conv_bytes = self._item_bytes * layer["linear_qkv"] * layer["linear_conv_kernel_dim"]
            return int(STATE_ITEM_BYTES * layer["linear_v"] * layer["state"] + conv_bytes)
        if layer.layer_type == "conv":
            return int(self._item_bytes * layer["width"] * layer["conv_L_cache"])
        return 0

    def _mixer_bytes(self, layer: Hparams) -> int:
        """The temporaries of a layer's attention, for one token."""
        if layer.layer_type == "linear_attention":
            # transformers computes the delta rule in float32, with some sixteen copies.
            return int(3 * self._item_bytes * layer["linear_qkv"] + 64 * layer["linear_v"])
        # With latent attention, each head's query is as wide as the cached key.
        cache = self._kv_layer(layer)
        head_size = layer["head"] if cache is None else cache.key_size
        query_bytes = self._item_bytes * layer["num_attention_heads"] * head_size
        return int(5 * query_bytes + 2 * self._kv_bytes(layer, context=1, step_tokens=1))

    def _mlp_bytes(self, layer: Hparams) -> int:
        """The temporaries of a layer's MLP and experts, for one token."""
        settings = layer.settings
        width = max(layer["inner"], settings.get("shared_expert_intermediate_size", 0))
        numbers = 4 * width
        if chosen := settings.get("num_experts_per_tok") or settings.get("top_k_experts"):
            numbers += chosen * (layer["expert_inner"] + layer["width"])
        return int(self._item_bytes * numbers)
