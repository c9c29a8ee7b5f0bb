"""gpt-oss: attention sinks, biases throughout, and experts with a clamped SwiGLU."""

from .hparams import Key, Length, Size
from .record import ATTENTION_BLOCK, Architecture
from .rope import BASE
from .settings import DENSE, routing, sliding_layers
from .tensor_specs import ATTENTION, POST_ATTENTION_NORM, TensorSpec, biased, moe

GPT_OSS = Architecture(
    "gpt-oss",
    "GptOssForCausalLM",
    "gpt-oss",
    settings={
        **DENSE,
        **routing("num_local_experts"),
        "intermediate_size": Key("expert_feed_forward_length", Size),
        "sliding_window": Key("attention.sliding_window", Length),
        "layer_types": sliding_layers(2),
    },
    layer=(
        *ATTENTION,
        TensorSpec("attn_sinks.weight", "self_attn.sinks", "num_attention_heads"),
        POST_ATTENTION_NORM,
        *biased(*moe(router="router")),
    ),
    fixed={"rope.freq_base_swa": BASE},
    blocks=(ATTENTION_BLOCK,),
    expert_gate="swiglu_oai",
    eager_attention=True,
    overflows_float16=True,
    uses_harmony=True,
)
RECORDS = (GPT_OSS,)
