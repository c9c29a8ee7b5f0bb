"""Granite, dense and MoE: Llama with multipliers on embeddings, attention, residuals and logits."""

from dataclasses import replace

from .hparams import Key, NotNegative, Positive, Size
from .llama import LLAMA
from .record import ATTENTION_BLOCK, Block, Forward
from .settings import DENSE, routing
from .tensor_specs import ATTENTION, SECOND_NORM, matrix, moe

_MULTIPLIERS = {
    "logits_scaling": Key("logit_scale", Positive),
    "residual_multiplier": Key("residual_scale", NotNegative, 1.0),
    "embedding_multiplier": Key("embedding_scale", NotNegative, 1.0),
    "attention_multiplier": Key(
        "attention.scale", NotNegative, lambda hparams: hparams["head_dim"] ** -0.5
    ),
}
GRANITE = replace(
    LLAMA,
    name="granite",
    model_class="GraniteForCausalLM",
    models="Granite",
    settings={**LLAMA.settings, **_MULTIPLIERS},
    forward=Forward(
        attention_scale=lambda hparams: hparams["attention_multiplier"], interleaves_rope=True
    ),
    # For Granite, llama.cpp uses this key to switch RoPE itself on or off.
    fixed={"rope.scaling.finetuned": True},
)
MOE = replace(
    GRANITE,
    name="granitemoe",
    model_class="GraniteMoeForCausalLM",
    models="Granite-MoE",
    settings={**DENSE, **_MULTIPLIERS, **routing("num_local_experts")},
    layer=(*ATTENTION, SECOND_NORM, *moe("block_sparse_moe", "router")),
    blocks=(ATTENTION_BLOCK,),
    expert_gate="silu",
)
SHARED = replace(
    MOE,
    model_class="GraniteMoeSharedForCausalLM",
    models="Granite-MoE with a shared expert",
    chosen_by="blk.0.ffn_up_shexp.weight",
    settings={
        **MOE.settings,
        "shared_intermediate_size": Key("expert_shared_feed_forward_length", Size),
    },
    layer=(
        *MOE.layer,
        matrix("ffn_gate_shexp", "shared_mlp.input_linear", "shared_intermediate_size width"),
        matrix("ffn_up_shexp", "shared_mlp.input_linear", "shared_intermediate_size width"),
        matrix("ffn_down_shexp", "shared_mlp.output_linear", "width shared_intermediate_size"),
    ),
    blocks=(
        ATTENTION_BLOCK,
        Block("shared_mlp", ("input_linear",), "input_linear", "output_linear", "width", "silu"),
    ),
)
RECORDS = (GRANITE, MOE, SHARED)
