"""Tiny models that have a published chat template, and recite a reply in its family's format.

Each thinks if its family does, and then calls a tool. With that call's first token banned, it
answers instead.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise

import gguf
import numpy as np
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.inputs import VOCABULARIES, missing

THOUGHT, ANSWER = "Ask somebody.", "Take an umbrella!"
NAME, ARGUMENTS = "find_ferry", {"port": "Oban", "seats": 3}
_PROPERTIES = {"port": {"type": "string"}, "seats": {"type": "integer"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["port"]}
_FUNCTION = {"name": NAME, "description": "The next ferry.", "parameters": _SCHEMA}
TOOLS = [{"type": "function", "function": _FUNCTION}]

_JSON = '{"port": "Oban", "seats": 3}'
_NAMED = f'{{"name": "{NAME}", "arguments": {_JSON}}}'
_HERMES = f"<tool_call>\n{_NAMED}\n</tool_call>"
_XML = (
    f"<tool_call>\n<function={NAME}>\n<parameter=port>\nOban\n</parameter>\n"
    "<parameter=seats>\n3\n</parameter>\n</function>\n</tool_call>"
)
_PAIRS = (
    "<arg_key>port</arg_key><arg_value>Oban</arg_value>\n"
    "<arg_key>seats</arg_key>\n<arg_value>3</arg_value>\n"
)
_THINKS = f"<think>\n{THOUGHT}\n</think>\n\n"


def _deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "▁")


@dataclass(frozen=True)
class Family:
    """`thinking` is how a reply starts when a request gives the template `variables`."""

    template: str
    parsers: tuple
    stop: str
    call: str
    thinking: str = ""
    variables: dict = field(default_factory=dict)


FAMILIES = {
    "Qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", ("hermes", None), "<|im_end|>", _HERMES),
    "Qwen3": Family("Qwen-Qwen3-0.6B", ("hermes", "qwen3"), "<|im_end|>", _HERMES, _THINKS),
    "Qwen3-Coder": Family("Qwen3-Coder", ("qwen3_coder", None), "<|im_end|>", _XML),
    "Qwen3.5": Family(
        "Qwen3.5-4B", ("qwen3_coder", "qwen3"), "<|im_end|>", _XML, f"{THOUGHT}\n</think>\n\n"
    ),
    "Llama 3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        ("llama3_json", None),
        "<|eot_id|>",
        _NAMED.replace("arguments", "parameters"),
    ),
    "Mistral": Family(
        "mistralai-Mistral-Nemo-Instruct-2407", ("mistral", None), "</s>", f"[TOOL_CALLS][{_NAMED}]"
    ),
    "Gemma 4": Family(
        "google-gemma-4-31B-it",
        ("gemma4", "gemma4"),
        "<turn|>",
        f'<|tool_call>call:{NAME}{{port:<|"|>Oban<|"|>,seats:3}}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        {"enable_thinking": True},
    ),
    "GLM": Family(
        "GLM-4.6",
        ("glm47", "glm47"),
        "<|user|>",
        f"<tool_call>{NAME}\n{_PAIRS}</tool_call>",
        _THINKS,
    ),
    "DeepSeek": Family(
        "deepseek-ai-DeepSeek-V3.1",
        ("deepseek_v31", "deepseek_v3"),
        _deepseek("<|end~of~sentence|>"),
        _deepseek(
            f"<|tool~calls~begin|><|tool~call~begin|>{NAME}<|tool~sep|>{_JSON}"
            "<|tool~call~end|><|tool~calls~end|>"
        ),
        f"{THOUGHT}</think>",
        {"thinking": True},
    ),
    "Granite": Family(
        "ibm-granite-granite-3.3-2B-Instruct",
        ("granite", None),
        "<|end_of_text|>",
        f"<|tool_call|>[{_NAMED}]",
    ),
}

_CONTROL = r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|</?s>"
_MARKERS = re.compile(rf"({_CONTROL}|</?(?:think|tool_call|tool_response|arg_key|arg_value)>)")
_LETTERS = bytes_to_unicode()
_WIDTH = 128


def as_bytes(ids):
    return bytes(list(_LETTERS)[index] for index in ids if index < 256).decode()


def published_template(name):
    if not (path := VOCABULARIES / "templates" / f"{name}.jinja").exists():
        pytest.skip(missing("the published chat templates"))
    return path.read_text()


def write_reciter(path, family, template=None, keys=()):
    """Gives the id of the call's first token. `template` is stored in place of the family's."""
    published = published_template(family.template)
    texts = (published, family.call, family.thinking, family.stop)
    tokens = [*_LETTERS.values(), "~~", *dict.fromkeys(_MARKERS.findall(f"<s>{''.join(texts)}"))]
    kinds = [1] * 257 + [3 if re.fullmatch(_CONTROL, one) else 4 for one in tokens[257:]]
    used = set()

    def tokenize(text):
        """A token decides the next, so none may come twice: text gets new tokens, all different."""
        pieces = [""]
        for part in re.findall(f"{_MARKERS.pattern[1:-1]}|.", text, re.S):
            if len(part) > 1 and part not in used:
                used.add(part)
                pieces += [part, ""]
            else:
                pieces[-1] += "".join(_LETTERS[byte] for byte in part.encode())
        own = []
        for piece in pieces:
            ends = [*range(0, max(len(piece) - 3, 1), 9), len(piece)]
            own += [piece] if piece in used else [piece[a:b] for a, b in pairwise(ends) if piece]
        assert len(set(own)) == len(own) and min(map(len, own), default=2) > 1, own
        tokens.extend(one for one in own if one not in tokens)
        return list(map(tokens.index, own))

    thinking, call, answer = map(tokenize, (family.thinking, family.call, ANSWER))
    stop = tokens.index(family.stop)
    rules = [(a, b, None, 1) for a, b in pairwise([None, *thinking, *call, stop])]
    rules += [(a, b, None, 0.5) for a, b in pairwise([[None, *thinking][-1], *answer, stop])]
    own = {"tokenizer.chat_template": template or published, "tokenizer.ggml.eos_token_id": stop}
    own["tokenizer.ggml.bos_token_id"] = tokens.index("<s>")
    _write(path, "llama", tokens, kinds + [1] * (len(tokens) - len(kinds)), rules, own | dict(keys))
    return call[0]


def write_gpt_oss(path):
    """Its ids are Harmony's, by which vLLM reads it. Gives the id that leads to the call."""
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    def ids(text):
        return get_encoding().encode(text, allowed_special="all")

    channel, message, assistant = ids("<|channel|><|message|>assistant")
    thought, answer = ids("Ask somebody."), ids("Take an umbrella!")
    turn = [channel, *ids("analysis"), message, *thought, *ids("<|end|><|start|>"), assistant]
    header = ids(f"commentary to=functions.{NAME}")
    call, final = ids('{"port":"Oban","seats":3}<|call|>'), ids("final")[0]
    rules = [(a, b, None, 1) for a, b in pairwise([assistant, *turn])][:-1]
    rules += [(ids("<|start|>")[0], assistant, None, 1)]
    chains = ([*header, message], call, [final, message], [*answer, *ids("<|return|>")])
    rules += [(a, b, None, 1) for chain in chains for a, b in pairwise(chain)]
    rules += [(channel, header[0], thought[1], 0.95), (channel, final, thought[1], 0.9)]
    rules += [(message, call[0], header[0], 0.9), (message, answer[0], final, 0.9)]
    tokens = [*_LETTERS.values(), "~~", *(f"t{index}" for index in range(257, 200_019))]
    tokens[call[-1]], tokens[ids("<|return|>")[0]] = "<|call|>", "<|return|>"
    kinds = [3 if token.startswith("<|") else 1 for token in tokens]
    keys = {"tokenizer.ggml.eos_token_id": tokens.index("<|return|>")}
    keys |= {"gpt-oss.expert_count": 2, "gpt-oss.expert_used_count": 2}
    keys |= {"gpt-oss.expert_feed_forward_length": 32, "gpt-oss.attention.sliding_window": 16}
    _write(path, "gpt-oss", tokens, kinds, rules, keys)
    return header[0]


def _write(path, name, tokens, kinds, rules, keys):
    """A rule is (token, next, earlier, score). A token without rules counts as None.

    An embedding is one-hot in its lower half. In gpt-oss, attention puts the mean of its window in
    the upper half, so a rule with `earlier` scores more if that token is in the window.
    """
    half, is_moe = _WIDTH // 2, name == "gpt-oss"
    slots = list(dict.fromkeys([None, *(one for rule in rules for one in (rule[0], rule[2]))]))
    table, head = np.zeros((2, len(tokens), _WIDTH), np.float16)
    table[:, 0] = 1
    table[slots[1:]] = np.eye(half, _WIDTH)[1 : len(slots)]
    for token, following, earlier, score in rules:
        head[following, slots.index(token)] = 8 * score
        head[following, half + slots.index(earlier)] = 0 if earlier is None else 4
    shapes = {"attn_q.weight": (_WIDTH, _WIDTH), "attn_k.weight": (half, _WIDTH)}
    for part, shape in {"gate": (32, _WIDTH), "up": (32, _WIDTH), "down": (_WIDTH, 32)}.items():
        if is_moe:
            shapes[f"ffn_{part}_exps.weight"] = (2, *shape)
            shapes[f"ffn_{part}_exps.bias"] = (2, shape[0])
        else:
            shapes[f"ffn_{part}.weight"] = shape
    if is_moe:
        shapes |= {
            "ffn_gate_inp.weight": (2, _WIDTH),
            "ffn_gate_inp.bias": 2,
            "attn_sinks.weight": 2,
        }
    layer = {tensor: np.zeros(shape, np.float32) for tensor, shape in shapes.items()}
    layer["attn_v.weight"] = np.eye(half, _WIDTH, dtype=np.float32)
    layer["attn_output.weight"] = np.eye(_WIDTH, k=-half, dtype=np.float32) * is_moe
    ones = np.ones(_WIDTH, np.float32)
    layer["attn_norm.weight"] = layer[f"{'post_attention' if is_moe else 'ffn'}_norm.weight"] = ones

    writer = gguf.GGUFWriter(path, name)
    own = {"block_count": 1, "context_length": 4096, "embedding_length": _WIDTH}
    own |= {"feed_forward_length": 32, "attention.head_count": 2, "attention.head_count_kv": 1}
    own["attention.layer_norm_rms_epsilon"] = 1e-5
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds}
    keys = {f"{name}.{key}": value for key, value in own.items()} | keys
    keys |= {f"tokenizer.ggml.{k}": v for k, v in (tokenizer | {"merges": ["~ ~"]}).items()}
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {"token_embd.weight": table, "output.weight": head, "output_norm.weight": ones}
    for tensor, values in (tensors | {f"blk.0.{k}": v for k, v in layer.items()}).items():
        writer.add_tensor(tensor, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
