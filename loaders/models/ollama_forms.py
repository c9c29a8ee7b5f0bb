"""Translates the forms that Ollama's library publishes into those of llama.cpp's converter.

Ollama's own converter has named some keys and tensors differently, left out keys whose values its
engine knew, and put a model's vision and audio encoders into the same file. Only the view of the
header changes here, and no file does. The facts are from Ollama's llama/compat, its convert, and
the model code that it had in Go.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.gguf.metadata import Metadata
from qpack.format_spec.gguf.strings import Strings

_ARCHITECTURE = "general.architecture"
_PRE = "tokenizer.ggml.pre"
_TOKENS = "tokenizer.ggml.tokens"
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")


class Form(Mapping[str, Any]):
    """A file's metadata as translated so far, with its `tensors`. Values are decoded on demand.

    A key that starts with a dot is the architecture's. `stored_names` gives the file's name of each
    renamed tensor, and `refusal` says why the form cannot be run, if it cannot.
    """

    def __init__(self, metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
        self._stored = metadata
        self._stored_keys = {key: key for key in metadata}
        self._changed: dict[str, object] = {}
        self.tensors = dict(tensors)
        self.refusal = ""
        self.stored_names: dict[str, str] = {}

    def __getitem__(self, key: str) -> Any:
        key = self._full(key)
        value = self._changed[key] if key in self._changed else self._stored[self._stored_keys[key]]
        return value.tolist() if isinstance(value, Strings) else value

    def array(self, key: str) -> object:
        """Like `get`, but a file's array stays `Strings` or a NumPy array."""
        if key in self._changed or key not in self:
            return self._changed.get(key)
        if isinstance(self._stored, Metadata):
            return self._stored.array(self._stored_keys[key])
        return self[key]

    def tokens(self) -> Strings | None:
        tokens = self.array(_TOKENS)
        if isinstance(tokens, list) and all(isinstance(token, str) for token in tokens):
            return Strings.of(tokens)
        return tokens if isinstance(tokens, Strings) else None

    def __contains__(self, key: object) -> bool:
        return self._full(str(key)) in self._stored_keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_keys)

    def __len__(self) -> int:
        return len(self._stored_keys)

    def set(self, key: str, value: object) -> None:
        key = self._full(key)
        self._stored_keys[key] = key
        self._changed[key] = value

    def default(self, key: str, value: object) -> None:
        if key not in self:
            self.set(key, value)

    def drop(self, *keys: str) -> None:
        for key in map(self._full, keys):
            self._stored_keys.pop(key, None)
            self._changed.pop(key, None)

    def move(self, old: str, new: str) -> None:
        """Rename a key. If the file has both with different values, `old` stays, to be reported."""
        if old in self:
            self.default(new, self[old])
            if self[new] == self[old]:
                self.drop(old)

    def number(self, key: str) -> int:
        """A whole number's value, or 0."""
        value = self.get(key)
        return value if type(value) is int else 0

    def rename_architecture(self, new: str) -> None:
        old = f"{self[_ARCHITECTURE]}."
        for key in [key for key in self if key.startswith(old)]:
            self._stored_keys[f"{new}.{key.removeprefix(old)}"] = self._stored_keys.pop(key)
        self.set(_ARCHITECTURE, new)

    def rename_tensors(self, new_names: Mapping[str, str]) -> None:
        """Rename tensors, which are given without their `blk.N.`, unless the new name is taken."""
        for name in list(self.tensors):
            in_layer = re.sub(r"^blk\.\d+\.", "", name)
            new = name.removesuffix(in_layer) + new_names.get(in_layer, in_layer)
            if new not in self.tensors:
                self.tensors[new] = replace(self.tensors.pop(name), name=new)
                self.stored_names[new] = name

    def hide(self, *prefixes: str) -> bool:
        """Leave out the tensors with these prefixes, and return whether there were any."""
        count = len(self.tensors)
        self.tensors = {
            name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefixes)
        }
        return len(self.tensors) < count

    def rows(self, tensor: str) -> int:
        return self.tensors[tensor].rows if tensor in self.tensors else 0

    def _full(self, key: str) -> str:
        return f"{self.get(_ARCHITECTURE)}{key}" if key.startswith(".") else key


def translate(metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> Form:
    """The file as llama.cpp's converter would have written it. Its own files are unchanged."""
    form = Form(metadata, tensors)
    if translation := _TRANSLATIONS.get(str(form.get(_ARCHITECTURE))):
        translation(form)
    return form


def _gemma3(form: Form) -> None:
    ollama_keys = (
        ".mm.tokens_per_image",
        ".rope.global.freq_base",
        ".rope.local.freq_base",
        "tokenizer.ggml.add_padding_token",
        "tokenizer.ggml.add_unknown_token",
    )
    epsilon = ".attention.layer_norm_rms_epsilon"
    had_encoders = form.hide(*_ENCODERS)
    is_ollamas = had_encoders or any(key in form for key in ollama_keys) or epsilon not in form
    if not is_ollamas:
        return
    form.move(".rope.global.freq_base", ".rope.freq_base")
    form.move(".rope.local.freq_base", ".rope.freq_base_swa")
    form.default(".rope.freq_base", 1e6)
    form.default(epsilon, 1e-6)
    form.default("tokenizer.ggml.add_space_prefix", False)
    form.default("tokenizer.chat_template", "gemma")
    layers = form.number(".block_count")
    context = form.number(".context_length")
    has_window = form.number(".attention.sliding_window") < context
    # The 4B, 12B and 27B are known by their depth or their context, and omit their RoPE scaling.
    if context >= 131072 or (has_window and layers in (34, 48, 62)):
        form.default(".rope.scaling.factor", 8.0)
    # The 1B states Gemma 2's soft cap, which Gemma 3 does not have.
    if has_window and layers == 26:
        form.drop(".final_logit_softcapping")
    # The vocabulary may end with tokens for images, which have no embedding.
    if tokens := form.tokens():
        form.set(_TOKENS, tokens.first(form.rows("token_embd.weight")))


def _gemma4(form: Form) -> None:
    form.hide(*_ENCODERS)
    # Its scores are only ranks, so it would tokenize wrongly as the SentencePiece that it claims.
    if form.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in form:
        form.set("tokenizer.ggml.model", "gemma4")
    form.move(".rope.local.freq_base", ".rope.freq_base_swa")
    form.rename_tensors(
        {
            "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
            "layer_scalar": "layer_output_scale.weight",
            "attn_post_norm.weight": "post_attention_norm.weight",
            "ffn_pre_norm.weight": "ffn_norm.weight",
            "ffn_pre_norm_2.weight": "pre_ffw_norm_2.weight",
            "ffn_post_norm.weight": "post_ffw_norm.weight",
            "ffn_post_norm_1.weight": "post_ffw_norm_1.weight",
            "ffn_post_norm_2.weight": "post_ffw_norm_2.weight",
        }
    )


def _qwen_hybrid(form: Form) -> None:
    form.hide(*_ENCODERS, "mtp.")
    form.rename_tensors({"ssm_dt": "ssm_dt.bias"})
    key = ".attention.head_count_kv"
    heads = form.get(key)
    if isinstance(heads, list) and 0 in heads and any(heads):
        form.default(".attention.recurrent_layers", [not count for count in heads])
        attention_heads = next(count for count in heads if count)
        form.set(key, [count or attention_heads for count in heads])
    # These say which pairs take an image's height and width. For text, all take the position.
    form.drop(".rope.mrope_section", ".rope.mrope_interleaved")
    usual = {".ssm.v_head_reordered": form[_ARCHITECTURE] != "qwen3next", ".norm_top_k_prob": True}
    for key, value in usual.items():
        if form.get(key, value) != value:
            form.refusal = f"its {form[_ARCHITECTURE] + key!r} is {form[key]}"


def _gpt_oss(form: Form) -> None:
    form.rename_architecture("gpt-oss")
    form.set(_PRE, "gpt-4o")
    form.default(".rope.scaling.type", "yarn")
    form.default(".expert_feed_forward_length", form.rows("blk.0.ffn_gate_exps.weight"))
    form.rename_tensors(
        {
            "attn_out.weight": "attn_output.weight",
            "attn_out.bias": "attn_output.bias",
            "attn_sinks": "attn_sinks.weight",
            "ffn_norm.weight": "post_attention_norm.weight",
        }
    )
    if any(name.endswith("ffn_gate_up_exps.weight") for name in form.tensors):
        form.refusal = "its 'ffn_gate_up_exps' interleave the gate's rows with the up projection's"


def _mistral3(form: Form) -> None:
    new_keys = {
        ".rope.scaling.beta_fast": ".rope.scaling.yarn_beta_fast",
        ".rope.scaling.beta_slow": ".rope.scaling.yarn_beta_slow",
        ".rope.scaling.mscale_all_dim": ".rope.scaling.yarn_log_multiplier",
        ".rope.scaling_beta": ".attention.temperature_scale",
    }
    had_encoders = form.hide(*_ENCODERS)
    if (had_encoders or any(key in form for key in new_keys)) and _lacks_pre(form):
        form.set(_PRE, "tekken")
    for old, new in new_keys.items():
        form.move(old, new)
    if form.get(".rope.scaling.mscale") == 1:
        form.drop(".rope.scaling.mscale")
    if form.get(".rope.scaling.type") in ("", "default"):
        form.set(".rope.scaling.type", "none")


def _lfm2(form: Form) -> None:
    form.rename_tensors({"output_norm.weight": "token_embd_norm.weight"})
    if form.stored_names:
        form.set(_PRE, "lfm2")
        # The stated width may be that before LFM2's own adjustment.
        form.set(".feed_forward_length", form.rows("blk.0.ffn_gate.weight"))


def _llama(form: Form) -> None:
    """The first Llama 3 files name no pre-tokenizer."""
    if _lacks_pre(form):
        tokens = form.tokens()
        if tokens and tokens.find("<|eot_id|>") == 128009:
            form.set(_PRE, "llama-bpe")


def _glm_flash(form: Form) -> None:
    form.rename_architecture("deepseek2")
    form.set(_PRE, "glm4")
    # These have the latent's widths, and the usual keys a head's: the reverse of llama.cpp.
    form.drop(".attention.key_length_mla", ".attention.value_length_mla")


def _lacks_pre(form: Form) -> bool:
    return form.get("tokenizer.ggml.model") == "gpt2" and form.get(_PRE, "") in ("", "default")


_TRANSLATIONS: dict[str, Callable[[Form], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm_flash,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen35": _qwen_hybrid,
    "qwen35moe": _qwen_hybrid,
    "qwen3next": _qwen_hybrid,
}
