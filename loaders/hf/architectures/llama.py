"""Llama, and so Mistral and SmolLM2, whose files say the same."""

from .record import Architecture, Block, Key, Length, NotNegative, Size

RECORD = Architecture(
    "llama",
    "LlamaForCausalLM",
    settings={
        "num_hidden_layers": Key("block_count", Size),
        "hidden_size": Key("embedding_length", Size),
        "num_attention_heads": Key("attention.head_count", Size),
        "num_key_value_heads": Key(
            "attention.head_count_kv", Size, lambda known: known["num_attention_heads"]
        ),
        "head_dim": Key(
            "attention.key_length", Size, lambda k: k["hidden_size"] // k["num_attention_heads"]
        ),
        "intermediate_size": Key("feed_forward_length", Size),
        "max_position_embeddings": Key("context_length", Length),
        "rms_norm_eps": Key("attention.layer_norm_rms_epsilon", NotNegative),
    },
    flags={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"},
    whole_heads=True,
    interleaved=("q_proj", "k_proj"),
    blocks=(
        Block("self_attn", ("q_proj", "k_proj", "v_proj"), "qkv_proj", "o_proj", "heads"),
        Block("mlp", ("gate_proj", "up_proj"), "gate_up_proj", "down_proj", "width", "silu"),
    ),
    plain_layers=True,
)
