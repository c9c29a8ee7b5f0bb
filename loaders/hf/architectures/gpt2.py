"""GPT-2, which learns its positions, and whose Q, K and V are one matrix already."""

from .record import Architecture, Key, Length, NotNegative, Size

RECORD = Architecture(
    "gpt2",
    "GPT2LMHeadModel",
    settings={
        "num_hidden_layers": Key("block_count", Size),
        "hidden_size": Key("embedding_length", Size),
        "num_attention_heads": Key("attention.head_count", Size),
        "n_inner": Key("feed_forward_length", Size),
        "max_position_embeddings": Key("context_length", Length),
        "layer_norm_epsilon": Key("attention.layer_norm_epsilon", NotNegative),
    },
    biased=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
    rotary=False,
    whole_heads=True,
)
