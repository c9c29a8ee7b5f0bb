"""The memory that vLLM takes beside the weights, from a model's sizes alone."""

from collections import Counter
from dataclasses import dataclass

from qpack.loaders.models.architectures.hparams import Hparams

# Sampling sorts the logits, and keeps several copies of them.
_BYTES_FOR_A_LOGIT = 48


@dataclass(frozen=True)
class ServerSizes:
    """`item` is the bytes of a number in the activations and the KV cache."""

    hparams: Hparams
    item: int = 2

    def cache_bytes(self, context: int, tokens: int, sequences: int) -> int:
        """The least KV cache that vLLM starts with, for steps of `tokens` from `sequences`.

        It holds one whole context. With recurrent layers it must also have a block for each
        sequence, and a block holds the states of as many layers as the rarest kind has.
        """
        layers = self._layers
        whole = sum(self._cache_of(layer, context, tokens) for layer in layers)
        states = [self._cache_of(layer, 0, tokens) for layer in layers]
        rarest = min(Counter(map(_kind, layers)).values())
        return max(whole, sequences * rarest * max(states))

    def step_bytes(self, tokens: int, sequences: int) -> int:
        """The activations of such a step. vLLM's attention keeps no scores in memory."""
        return self._chunk_bytes(tokens) + sequences * self._logit_bytes

    @property
    def _logit_bytes(self) -> int:
        return int(self.hparams["vocab_size"] * _BYTES_FOR_A_LOGIT)

    def _chunk_bytes(self, tokens: int) -> int:
        per_layer_input = self.hparams.settings.get("hidden_size_per_layer_input", 0)
        hidden = 6 * self.hparams["hidden_size"] + 3 * per_layer_input * len(self.hparams.layers)
        stage = max(self._largest_stage(layer, tokens) for layer in self._layers)
        return int(tokens * hidden * self.item + stage)

    @property
    def _layers(self) -> list[Hparams]:
        return [self.hparams.at(index) for index in self.hparams.layers]

    def _cache_of(self, layer: Hparams, context: int, chunk: int) -> int:
        match _kind(layer):
            case "sliding_attention":
                context = min(context, layer["sliding_window"] + chunk)
            case "linear_attention":
                window = layer["linear_qkv"] * layer["linear_conv_kernel_dim"]
                return int(4 * layer["linear_v"] * layer["state"] + self.item * window)
            case "conv":
                return int(self.item * layer["width"] * layer["conv_L_cache"])
        return int(self.item * layer["cached"] * context)

    def _largest_stage(self, layer: Hparams, tokens: int) -> int:
        """The temporaries of a layer's attention or of its MLP, whichever are larger."""
        settings, heads = layer.settings, layer["num_attention_heads"]
        chosen = settings.get("num_experts_per_tok") or settings.get("top_k_experts") or 0
        inner = max(layer["inner"], settings.get("shared_expert_intermediate_size", 0))
        mlp = 4 * inner + (chosen and chosen * (layer["expert_inner"] + layer["width"]))
        if _kind(layer) == "linear_attention":
            # transformers computes the delta rule in float32, with some sixteen copies.
            mixer = tokens * (3 * self.item * layer["linear_qkv"] + 64 * layer["linear_v"])
        else:
            # With latent attention, each head's query is as wide as the cached key.
            head = layer["cached"] if "kv_lora_rank" in settings else layer["head"]
            mixer = tokens * self.item * (5 * heads * head + 2 * layer["cached"])
        return int(max(mixer, tokens * self.item * mlp))


def _kind(layer: Hparams) -> str:
    """A layer's type, as transformers' cache takes it."""
    if "layer_types" in layer.settings:
        return layer.layer_type
    return "sliding_attention" if layer.settings.get("sliding_window") else "full_attention"
