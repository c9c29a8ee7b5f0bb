"""Granite: a Llama with four multipliers."""

from dataclasses import replace

from . import llama
from .record import Key, NotNegative, Positive

RECORD = replace(
    llama.RECORD,
    name="granite",
    model_class="GraniteForCausalLM",
    settings={
        **llama.RECORD.settings,
        "logits_scaling": Key("logit_scale", Positive),
        "residual_multiplier": Key("residual_scale", NotNegative, lambda _: 1.0),
        "embedding_multiplier": Key("embedding_scale", NotNegative, lambda _: 1.0),
        "attention_multiplier": Key(
            "attention.scale", NotNegative, lambda k: k["head_dim"] ** -0.5
        ),
    },
    # llama.cpp takes this as the switch for rope itself.
    fixed={"rope.scaling.finetuned": True},
    plain_layers=False,
)
