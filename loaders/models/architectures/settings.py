"""Settings that many architectures share. Missing keys get llama.cpp's defaults."""

from types import EllipsisType

from .hparams import Count, Getter, Hparams, Key, Length, NotNegative, Size, any_layer_has
from .rope import Rope

ATTENTION_BIASES = [f"attn_{part}.bias" for part in ("q", "k", "v", "qkv", "output")]


def _head_size(hparams: Hparams) -> int:
    width = hparams["hidden_size"]
    heads = hparams["num_attention_heads"]
    if width % heads:
        hparams.header.refuse(f"its width of {width} is no multiple of its {heads} heads")
    return width_per_head(hparams)


HEAD_SIZE = Key("attention.key_length", Size, _head_size)
SHAPE: dict[str, object] = {
    "hidden_size": Key("embedding_length", Size),
    "num_attention_heads": Key("attention.head_count", Size),
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": Key("context_length", Length),
}
DENSE: dict[str, object] = {
    **SHAPE,
    "num_key_value_heads": Key(
        "attention.head_count_kv", Size, lambda hparams: hparams["num_attention_heads"]
    ),
    "intermediate_size": Key("feed_forward_length", Size),
    "rms_norm_eps": Key("attention.layer_norm_rms_epsilon", NotNegative),
    "attention_bias": any_layer_has(*ATTENTION_BIASES),
    "rope_parameters": Rope(),
}


def routing(count_setting: str, used_setting: str = "num_experts_per_tok") -> dict[str, object]:
    """The total and per-token expert counts, under the names this model's configuration uses."""

    def used(hparams: Hparams) -> int:
        count: int = hparams.arch_key("expert_used_count", Size)
        if count > hparams[count_setting]:
            hparams.refuse(
                "expert_used_count", f"is {count}, of only {hparams[count_setting]} experts"
            )
        return count

    return {count_setting: Key("expert_count", Size), used_setting: used}


def _share_of_mlp_width(hparams: Hparams) -> int:
    width: int = hparams.arch_key("feed_forward_length", Size)
    experts_used: int = hparams.arch_key("expert_used_count", Size)
    return width // experts_used


EXPERT_WIDTH = Key("expert_feed_forward_length", Count, _share_of_mlp_width)


def width_per_head(hparams: Hparams) -> int:
    return int(hparams["hidden_size"] // hparams["num_attention_heads"])


def sliding_layers(period: int | EllipsisType = ...) -> Getter:
    """The getter for `layer_types`, from a per-layer list or a period ending in full attention."""

    def layer_types(hparams: Hparams) -> list[str]:
        key = "attention.sliding_window_pattern"
        if hparams.is_list(key) or period is ...:
            pattern = hparams.per_layer(key, bool | int)
        else:
            every = hparams.arch_key(key, Count, period)
            pattern = [every == 0 or (layer + 1) % every != 0 for layer in hparams.layers]
        has_window = hparams["sliding_window"]
        return [
            "sliding_attention" if slides and has_window else "full_attention" for slides in pattern
        ]

    return layer_types
