"""The tiny models as Ollama's library would have them, against llama.cpp on the usual files."""

import re

import gguf
import numpy as np
import pytest

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.models.header import Header
from qpack.loaders.models.ollama_forms import translate
from tests.support.commands import run_json
from tests.support.language_models import logits_of
from tests.support.llama_cpp import Tiny, open_llm
from tests.support.vocabularies import (
    NORMAL,
    byte_level,
    endings_of,
    metadata_of,
    pieces_of,
    sentencepiece,
    tokenizer_of,
)

pytestmark = pytest.mark.torch
ENCODERS = ["v.blk.0.attn_q.weight", "a.blk.0.ffn_norm.weight", "mm.input_projection.weight"]
PRE = "/tokenizer.ggml.pre"


def renaming(new_names=None, added=()):
    def change(tensors):
        for old, new in (new_names or {}).items():
            names = [name for name in tensors if re.search(old, name)]
            assert names, old
            tensors |= {re.sub(old, new, name): tensors.pop(name) for name in names}
        tensors |= dict.fromkeys(added, np.ones((4, 8), np.float32))

    return change


def changed(tiny, folder, architecture, keys, change):
    """Like `Tiny.changed`, but it can rename the `architecture`. A string in `keys` moves a key."""
    fields = gguf.GGUFReader(tiny.path("F32")).fields
    old = fields["general.architecture"].contents()
    own = {k[len(old) + 1 :]: f.contents() for k, f in fields.items() if k.startswith(f"{old}.")}
    dropped, whole = dict.fromkeys(own), {"/general.architecture": architecture or old}
    for key, value in keys.items():
        if key[0] == "/":
            whole[key] = value
        elif isinstance(value, str) and value[0] == ">":
            own[value[1:]] = own.pop(key)
        else:
            own[key] = value
    whole |= {f"/{architecture or old}.{key}": value for key, value in own.items()}
    return tiny.changed(folder, dropped | whole, change)


QWEN = {
    "attention.head_count_kv": [0, 0, 0, 2],
    "attention.recurrent_layers": None,
    "full_attention_interval": 3,
    "rope.dimension_sections": [11, 11, 10],
    "rope.mrope_section": [11, 11, 10],
    "rope.mrope_interleaved": True,
}
QWEN_TENSORS = renaming({r"ssm_dt\.bias": "ssm_dt"}, [*ENCODERS, "mtp.layers.0.attn_q.weight"])
GPT_OSS = {"expert_feed_forward_length": None, "rope.scaling.type": None, PRE: "default"}
GPT_OSS_NAMES = {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention": "ffn"}
UNSCALED = dict.fromkeys(["rope.scaling.type", "rope.scaling.factor"])
FORMS = {
    "Gemma 3 with vision": (
        "gemma3_text",
        None,
        UNSCALED
        | dict.fromkeys(
            ["rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon"]
        )
        | {"context_length": 131072},
        renaming(added=ENCODERS),
    ),
    "Gemma 3 for text": (
        "gemma3_text",
        None,
        {"rope.freq_base": ">rope.global.freq_base", "rope.freq_base_swa": ">rope.local.freq_base"},
        None,
    ),
    "Gemma 4": (
        "other/gemma4_text",
        None,
        {"vision.block_count": 1},
        renaming({r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}, ENCODERS),
    ),
    "Qwen3.5": ("qwen3_5_text", None, QWEN | {"ssm.v_head_reordered": True}, QWEN_TENSORS),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", None, QWEN | {"feed_forward_length": 0}, QWEN_TENSORS),
    "Qwen3-Next": ("other/qwen3_next", None, {"attention.head_count_kv": [0, 2, 0]}, QWEN_TENSORS),
    "gpt-oss": ("gpt_oss", "gptoss", GPT_OSS, renaming(GPT_OSS_NAMES)),
    "Ministral 3": (
        "other/ministral3",
        None,
        {
            "rope.scaling.yarn_beta_fast": ">rope.scaling.beta_fast",
            "rope.scaling.yarn_beta_slow": ">rope.scaling.beta_slow",
            "rope.scaling.yarn_log_multiplier": ">rope.scaling.mscale_all_dim",
            "attention.temperature_scale": ">rope.scaling_beta",
            "rope.scaling.mscale": 1.0,
            PRE: "default",
        },
        renaming(added=ENCODERS),
    ),
    "LFM2": (
        "other/lfm2",
        None,
        {"feed_forward_length": 7},
        renaming({"token_embd_norm": "output_norm"}),
    ),
    "GLM-4.7-Flash": (
        "other/deepseek_v3",
        "glm4moelite",
        {"attention.key_length": 40, "attention.value_length": 16, "attention.head_count_kv": 4}
        | {"attention.key_length_mla": 40, "attention.value_length_mla": 32},
        None,
    ),
}


@pytest.mark.parametrize("case", FORMS)
def test_a_form_has_the_logits_of_the_usual_file(tmp_path, case):
    name, *how = FORMS[case]
    tiny = Tiny(name)
    path = changed(tiny, tmp_path, *how)
    if case == "gpt-oss":
        path = qpack.convert(path, tmp_path / "packed.qpack").output
    model, _ = from_pretrained(path, "cpu")
    assert tiny.error(logits_of(model, tiny.ids)[0, -1], "F32") < tiny.tolerance
    assert not set(ENCODERS) & set(model.qpack)
    llm = open_llm(path)
    assert tiny.error(llm.logits(tiny.ids[0].tolist())[-1], "F32") < tiny.tolerance
    assert not set(ENCODERS) & {tensor.name for tensor in llm.report.tensors}
    assert run_json("inspect", path)["servable"] is True


@pytest.mark.parametrize(
    ("name", "architecture", "keys", "change", "cause"),
    [
        ("other/qwen3_5_text", None, {"ssm.v_head_reordered": False}, None, "reordered' is False"),
        ("other/qwen3_next", None, {"norm_top_k_prob": False}, None, "top_k_prob' is False"),
        ("gpt_oss", "gptoss", {}, renaming({"gate_exps": "gate_up_exps"}), "exps' interleave"),
    ],
    ids=["value heads", "routing", "gate and up"],
)
def test_a_form_that_differs_otherwise_is_refused(
    tmp_path, name, architecture, keys, change, cause
):
    path = changed(Tiny(name), tmp_path, architecture, keys, change)
    for load in (from_pretrained, qpack.LLM):
        with pytest.raises(qpack.QpackError, match=f"a form of Ollama's .*{cause}"):
            load(path, "cpu")


def translated(architecture, keys, tensors=None):
    metadata = {"general.architecture": architecture} | metadata_of(keys)
    return {k.removeprefix("tokenizer."): v for k, v in translate(metadata, tensors or {}).items()}


def test_the_tokenizers():
    pieces = {"▁": 0.0, "s": 1.0, "e": 2.0, "a": 3.0, "se": 4.0, "ea": 5.0}
    keys = sentencepiece(pieces, merges=["s e", "e a"], pre="gemma4")
    assert pieces_of(
        tokenizer_of(translated("gemma4", keys | {"ggml.bos_token_id": 1})), "sea"
    ) == ("<s> se a")
    keys = byte_level(["1 2", "3 4", "12 34"], pre="default")
    assert pieces_of(tokenizer_of(translated("gptoss", keys)), "1234") == "12 3 4"
    assert translated("llama", keys)["ggml.pre"] == "default"
    keys["ggml.tokens"] = [""] * 128009 + ["<|eot_id|>"]
    assert translated("llama", keys)["ggml.pre"] == "llama-bpe"
    keys = byte_level(added={"<done>": NORMAL}, eos_token_ids=[1, 259, 9999])
    assert endings_of(keys) == ["</s>", "<done>"]


@pytest.mark.parametrize(
    ("layers", "factor", "cap"), [(26, None, None), (34, 8, 30), (18, None, 30)]
)
def test_what_ollama_knows_of_each_gemma_3(layers, factor, cap):
    tensors = Header.read(Tiny("gemma3_text").path(), None).tensors
    own = {"block_count": layers, "context_length": 8192, "attention.sliding_window": 512}
    metadata = {f"gemma3.{key}": value for key, value in own.items()}
    metadata |= {"general.architecture": "gemma3", "gemma3.final_logit_softcapping": 30}
    form = translate(metadata | {"tokenizer.ggml.tokens": ["a"] * 321}, tensors)
    assert (form.get(".rope.scaling.factor"), form.get(".final_logit_softcapping")) == (factor, cap)
    assert len(form["tokenizer.ggml.tokens"]) == 320 and not form["tokenizer.ggml.add_space_prefix"]
    assert form["tokenizer.chat_template"] == "gemma"
