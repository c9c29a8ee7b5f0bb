"""Qwen2 and Qwen3, dense and MoE. Qwen3 has norms for Q and K."""

from dataclasses import replace

from .hparams import Count, Key, Size
from .record import ATTENTION_BLOCK, Architecture, mlp_block
from .settings import DENSE, EXPERT_WIDTH, routing
from .tensor_specs import ATTENTION, HEAD_NORMS, SECOND_NORM, TensorSpec, mlp, moe

ROUTING = {**routing("num_experts"), "moe_intermediate_size": EXPERT_WIDTH, "norm_topk_prob": True}
SHARED_WIDTH = {
    "shared_expert_intermediate_size": Key(
        "expert_shared_feed_forward_length", Count, Key("feed_forward_length", Size)
    )
}
MOE_AND_SHARED = (
    *moe(),
    *mlp("mlp.shared_expert", "_shexp", "shared_expert_intermediate_size"),
    # This gate is one number for each token, which scales the shared expert's output.
    TensorSpec("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", "width"),
)

QWEN2 = Architecture(
    "qwen2",
    "Qwen2ForCausalLM",
    "Qwen2, Qwen2.5",
    settings=DENSE,
    layer=(*ATTENTION, SECOND_NORM, *mlp()),
    blocks=(ATTENTION_BLOCK, mlp_block()),
)
QWEN2_MOE = replace(
    QWEN2,
    name="qwen2moe",
    model_class="Qwen2MoeForCausalLM",
    models="Qwen2-MoE",
    settings={**DENSE, **ROUTING, **SHARED_WIDTH, "norm_topk_prob": False},
    layer=(*ATTENTION, SECOND_NORM, *MOE_AND_SHARED),
    blocks=(ATTENTION_BLOCK, mlp_block("mlp.shared_expert")),
    expert_gate="silu",
)
QWEN3 = replace(
    QWEN2,
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    models="Qwen3",
    layer=(*QWEN2.layer, *HEAD_NORMS),
)
QWEN3_MOE = replace(
    QWEN3,
    name="qwen3moe",
    model_class="Qwen3MoeForCausalLM",
    models="Qwen3-MoE",
    settings={**DENSE, **ROUTING},
    layer=(*ATTENTION, *HEAD_NORMS, SECOND_NORM, *moe()),
    expert_gate="silu",
)
RECORDS = (QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE)
