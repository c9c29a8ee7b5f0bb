"""The transformers settings of a tiny model of each architecture, by default named as its type."""
# ruff: noqa: C408

from typing import Any

Settings = dict[str, Any]
VOCAB = 320
BOS = 257
EOS = 258


def rope(kind: str, theta: float, **more: object) -> Settings:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def yarn(theta: float, factor: float, original: int, **more: object) -> Settings:
    scaling = rope("yarn", theta, factor=factor, original_max_position_embeddings=original, **more)
    return scaling | {"max_position_embeddings": int(factor * original)}


# Windows and caps are far smaller than in real models, so that a short prompt meets them.
# Settings that llama.cpp fixes for an architecture, and no file holds, have llama.cpp's values.
BASE = dict(
    vocab_size=VOCAB, pad_token_id=0, bos_token_id=BOS, eos_token_id=EOS,
    hidden_size=256, intermediate_size=512, num_hidden_layers=2, max_position_embeddings=256,
    num_attention_heads=4, num_key_value_heads=2,
)  # fmt: skip
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=256)
GROUPED_EXPERTS = dict(
    EXPERTS, n_routed_experts=8, n_shared_experts=1, first_k_dense_replace=1,
    norm_topk_prob=True, routed_scaling_factor=2.5, num_hidden_layers=3,
)  # fmt: skip
QWEN_EXPERTS = dict(EXPERTS, num_experts=4, shared_expert_intermediate_size=512)
DELTA_NET = dict(
    num_hidden_layers=4, head_dim=256, linear_key_head_dim=32, linear_value_head_dim=32,
    linear_num_key_heads=4, linear_num_value_heads=8,
)  # fmt: skip
QWEN3_5 = DELTA_NET | rope(
    "default", 1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True
)
GRANITE = dict(
    attention_multiplier=0.08, embedding_multiplier=12.0, residual_multiplier=0.6,
    logits_scaling=6.0, tie_word_embeddings=True,
)  # fmt: skip
GEMMA = dict(head_dim=128, sliding_window=8)

TABLE: dict[str, Settings] = {
    "llama": rope(
        "llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "qwen3": dict(head_dim=128, tie_word_embeddings=True, **rope("default", 1e6)),
    "ministral3": dict(
        head_dim=128,
        **yarn(1e6, 16.0, 32, beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0,
               llama_4_scaling_beta=0.1),
    ),
    "phi3": dict(
        num_hidden_layers=3, max_position_embeddings=16384, original_max_position_embeddings=512,
        **rope("longrope", 1e4, partial_rotary_factor=0.75,
               short_factor=[1 + i / 16 for i in range(24)],
               long_factor=[1.0 + i for i in range(24)]),
    ),
    "granite": GRANITE,
    "smollm3": dict(num_hidden_layers=4, **rope("default", 5e6)),
    "gemma2": dict(
        GEMMA, query_pre_attn_scalar=128, attn_logit_softcapping=3.0, final_logit_softcapping=4.0
    ),
    "gemma3_text": dict(
        GEMMA, query_pre_attn_scalar=128, num_hidden_layers=6,
        rope_parameters={
            "sliding_attention": dict(rope_type="default", rope_theta=1e4),
            "full_attention": dict(rope_type="linear", rope_theta=1e6, factor=8.0),
        },
    ),
    "gemma4_text": dict(
        GEMMA, head_dim=64, global_head_dim=128, num_hidden_layers=4, final_logit_softcapping=4.0,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2, use_double_wide_mlp=True,
        vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=256,
    ),
    "gemma4_moe": dict(
        GEMMA, model_type="gemma4_text", head_dim=64, global_head_dim=128,
        layer_types=["sliding_attention", "full_attention"], final_logit_softcapping=4.0,
        hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=2,
        enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=256,
    ),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "qwen2_moe": dict(QWEN_EXPERTS, norm_topk_prob=False),
    "qwen3_moe": dict(EXPERTS, head_dim=128, num_experts=8, norm_topk_prob=True),
    "granitemoe": dict(GRANITE, intermediate_size=256, num_local_experts=8, num_experts_per_tok=3),
    "gpt_oss": dict(
        head_dim=64, intermediate_size=256, num_local_experts=4, num_experts_per_tok=2,
        sliding_window=8,
        **yarn(1.5e5, 32.0, 4096, beta_fast=32.0, beta_slow=1.0, truncate=True),
    ),
    "deepseek_v3": dict(
        GROUPED_EXPERTS, n_group=2, topk_group=1, scoring_func="sigmoid", num_key_value_heads=4,
        kv_lora_rank=256, q_lora_rank=256, qk_rope_head_dim=32, qk_nope_head_dim=64, v_head_dim=64,
        **yarn(1e4, 40.0, 64, beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4_moe": dict(
        GROUPED_EXPERTS, head_dim=128, attention_bias=True, use_qk_norm=True,
        num_nextn_predict_layers=0,
    ),
    "lfm2": dict(
        num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"],
        block_auto_adjust_ff_dim=False,
    ),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS,
}  # fmt: skip

NARROW = dict(hidden_size=64, intermediate_size=96, head_dim=32, max_position_embeddings=4096)
INKLING = dict(
    NARROW, n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=32,
    swa_head_dim=32, swa_num_attention_heads=4, swa_num_key_value_heads=2, sliding_window_size=8,
    vocab_size=VOCAB + 32, unpadded_vocab_size=VOCAB, n_layers_per_attn_res_block=2,
    rel_extent=20, log_scaling_n_floor=16, qk_l2_clip_threshold=4.0, rel_l2_clip_threshold=1.5,
    mlp_gate_softcap=2.0, mlp_up_softcap=3.0, final_logit_softcapping=4.0, route_scale=2.0,
)  # fmt: skip

# The llama.cpp that the tests run knows none of these, so its logits for them are recorded.
RECORDED: dict[str, Settings] = {
    "lfm3": dict(
        NARROW, num_hidden_layers=3, sliding_window=8,
        layer_types=["sliding_attention", "conv", "full_attention"],
    ),
    "qwen4_exp_text": dict(
        NARROW, num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2,
        linear_key_head_dim=16, linear_value_head_dim=16,
        linear_num_key_heads=2, linear_num_value_heads=4, output_gate_type="sigmoid",
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32,
        shared_expert_intermediate_size=64, hc_count=4, hc_lowrank=32,
        # With few heads many blocks would score 0, and llama.cpp breaks ties in no fixed way.
        indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=32,
        indexer_budget=16, indexer_compress_ratio=4,
        # The end of a text cuts the n-grams, and the prompt has commas.
        ple_layer_ids=[3], heads_per_ngram=1, ngram_vocab_size_base=500, split_ngram_parts=2,
        eos_token_id=ord(","),
        **rope("default", 1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2],
               mrope_interleaved=True),
    ),
    "inkling2_text": dict(
        INKLING, num_hidden_layers=3, layer_types=["hybrid", "hybrid_sliding", "hybrid"],
        swa_head_dim=16, swa_num_attention_heads=2, swa_num_key_value_heads=1,
    ),
    "inkling2_loop_text": dict(
        INKLING, num_hidden_layers=4, n_layers_per_attn_res_block=1,
        layer_types=["hybrid_sliding", "hybrid", "hybrid_sliding", "hybrid"],
        loop_config=dict(core_start=1, core_end=3, num_passes=3, gate_rank=32, is_varloop=False),
    ),
}  # fmt: skip
# The same architectures, with other choices that a published model may make.
RECORDED_OTHERS: dict[str, Settings] = {
    "lfm3_without_sandwich": dict(
        RECORDED["lfm3"], model_type="lfm3", use_sandwich_norm=False, tie_word_embeddings=False,
        conv_L_cache=4, sliding_window=150,
    ),
    "qwen4_with_yarn": dict(
        RECORDED["qwen4_exp_text"], model_type="qwen4_exp_text", tie_word_embeddings=True,
        hidden_size=192, hc_count=3, indexer_head_dim=24, indexer_budget=30,
        indexer_compress_ratio=3, ple_layer_ids=[1], ngram_size=4, heads_per_ngram=2,
        ple_conv_kernel_size=3,
        **yarn(1e4, 4.0, 128, partial_rotary_factor=0.5, mrope_section=[3, 3, 2],
               mrope_interleaved=True),
    ),
    "inkling2_loop_in_blocks": dict(
        INKLING, model_type="inkling2_loop_text", num_hidden_layers=7, conv_kernel_size=3, d_rel=12,
        layer_types=["hybrid_sliding"] * 3 + ["hybrid", "hybrid_sliding", "hybrid", "hybrid"],
        sliding_window_size=140, rel_extent=200,
        loop_config=dict(core_start=2, core_end=6, num_passes=2, gate_rank=24, is_varloop=True),
    ),
}  # fmt: skip
