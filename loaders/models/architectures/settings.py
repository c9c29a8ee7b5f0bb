"""Settings that many architectures share. Missing keys get llama.cpp's defaults."""

from typing import Any

from .facts import Count, Facts, Key, Length, NotNegative, Rule, Size, any_layer_has
from .rope import Rope

ATTENTION_BIASES = [f"attn_{part}.bias" for part in ("q", "k", "v", "qkv", "output")]


def _head_size(facts: Facts) -> int:
    width, heads = facts["hidden_size"], facts["num_attention_heads"]
    if width % heads:
        facts.header.refuse(f"its width of {width} is no multiple of its {heads} heads")
    return int(width // heads)


SHAPE: dict[str, Any] = {
    "hidden_size": Key("embedding_length", Size),
    "num_attention_heads": Key("attention.head_count", Size),
    "head_dim": Key("attention.key_length", Size, _head_size),
    "max_position_embeddings": Key("context_length", Length),
}
DENSE: dict[str, Any] = {
    **SHAPE,
    "num_key_value_heads": Key("attention.head_count_kv", Size, lambda f: f["num_attention_heads"]),
    "intermediate_size": Key("feed_forward_length", Size),
    "rms_norm_eps": Key("attention.layer_norm_rms_epsilon", NotNegative),
    "attention_bias": any_layer_has(*ATTENTION_BIASES),
    "rope_parameters": Rope(),
}


def routing(count_setting: str, used_setting: str = "num_experts_per_tok") -> dict[str, Any]:
    """The total and per-token expert counts, under the names this model's configuration uses."""

    def used(facts: Facts) -> int:
        count: int = facts.own("expert_used_count", Size)
        if count > facts[count_setting]:
            facts.refuse("expert_used_count", f"is {count}, of only {facts[count_setting]} experts")
        return count

    return {count_setting: Key("expert_count", Size), used_setting: used}


EXPERT_WIDTH = Key(
    "expert_feed_forward_length",
    Count,
    lambda f: f.own("feed_forward_length", Size) // f.own("expert_used_count", Size),
)


def sliding_layers(period: Any = ...) -> Rule:
    """The rule for `layer_types`, from a per-layer list or a period ending in full attention."""

    def layer_types(facts: Facts) -> list[str]:
        key = "attention.sliding_window_pattern"
        if facts.is_list(key) or period is ...:
            slides = facts.each_layer(key, bool | int)
        else:
            every = facts.own(key, Count, period)
            slides = [not every or (layer + 1) % every for layer in facts.layers]
        has_window = facts["sliding_window"]
        return ["sliding_attention" if one and has_window else "full_attention" for one in slides]

    return layer_types
