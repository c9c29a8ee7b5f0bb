"""Answers that are held to a JSON schema."""

import json

import jsonschema
import numpy as np
import pytest

import qpack
from qpack.hf import Generator, from_pretrained
from qpack.loaders.decoding.reply import Reply
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.sampling import schema as schemas
from qpack.loaders.decoding.sampling.options import Sampling
from qpack.loaders.decoding.sampling.sampler import Sampler
from qpack.loaders.decoding.sampling.token_bytes import token_bytes
from qpack.loaders.decoding.text.prompts import Prompt
from qpack.loaders.decoding.text.reasoning import ReasoningTracker
from tests.loaders.decoding.talking import ON_CPU, TEMPLATE, requests_of
from tests.support.commands import refusal, run
from tests.support.language_models import write_model
from tests.support.vocabularies import (
    CONTROL,
    UNUSED,
    USER_DEFINED,
    byte_level,
    own_tokenizer_of,
    sentencepiece,
)

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["猫", "dog", None]}},
}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
THINK = ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """It has more logits than tokens."""
    return write_model(
        tmp_path_factory.mktemp("random"),
        metadata={"tokenizer.chat_template": TEMPLATE},
        num_hidden_layers=1,
        max_position_embeddings=512,
        vocab_size=300,
    ).path


def test_a_random_model_writes_only_what_the_schema_allows(path, monkeypatch):
    built = []
    monkeypatch.setattr(schemas, "token_bytes", lambda *a: built.append(a) or token_bytes(*a))
    prompts = ["a", [{"role": "user", "content": "a"}]]
    for generator in (qpack.LLM(path, "cpu"), Generator(*from_pretrained(path, "cpu"))):
        for seed in range(4):
            reply = generator.stream(prompts[seed % 2], schema=PERSON, temperature=seed, seed=seed)
            jsonschema.validate(json.loads("".join(reply)), PERSON)
            assert reply.stopped_by == "end of text"
    assert len(built) == 2


def recite(tokenizer, prompt, said, schema):
    """The reply of a model that says what it may of `said`, and then stops if it may."""
    rows = len(tokenizer)
    prompt = Prompt(tokenizer.encode(prompt, add_special_tokens=False), prompt)
    constraint = schemas.SchemaConstraint(
        schemas.SchemaVocabulary(tokenizer, rows),
        schemas.grammar_of(schema),
        ReasoningTracker(tokenizer, prompt),
        [tokenizer.eos_id],
    )
    tokens = []
    for token in [*tokenizer.encode(said, add_special_tokens=False), tokenizer.eos_id]:
        if not constraint.allowed()[token]:
            break
        constraint.add(token)
        tokens.append(token)
    request = Request(prompt.ids, 99, stop_tokens=[tokenizer.eos_id])
    reply = Reply(tokenizer, prompt, request, iter(tokens), 99, [])
    list(reply)
    return reply.reasoning, reply.text, reply.stopped_by == "end of text"


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED, None])
def test_reasoning_is_free_and_the_answer_is_held(vocabulary, kind):
    analysis = "<|channel|>analysis<|message|>a b<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>"
    for markers, prompt, said, expected in [
        (THINK, "a", "\n<think>a b</think>\n\n[1, 2]", ("a b", "[1, 2]", True)),
        (THINK, "a<think>\n", "a b</think>[1]", ("a b", "[1]", True)),
        (THINK, "a", "<think>a b</think>so", ("a b", "", False)),
        (THINK, "a", "<think>a b", ("a b", "", False)),
        (THINK, "a", "[\n  1\n]", ("", "[\n  1\n]", True)),
        (THINK, "a", "[1]<think>", ("", "[1]", False)),
        (THINK, "a", "[1", ("", "[1", False)),
        (THINK, "a", "so", ("", "", False)),
        (THINK, "a<think></think>", "<think>", ("", "", False)),
        (["[THINK]", "[/THINK]"], "a", "[THINK]a[/THINK][1]", ("a", "[1]", True)),
        (["[THINK]", "[/THINK]"], "a", "[1]", ("", "[1]", True)),
        (HARMONY, "<|start|>assistant", f"{analysis}{final}[1]", ("a b", "[1]", True)),
        (HARMONY, "<|start|>assistant", f"{final}so", ("", "", False)),
    ]:
        added = dict.fromkeys(markers, kind) if kind else {}
        template = "{{ 0 }}" if kind else "{{ 0 }}" + "".join(markers)
        keys = vocabulary(added=added, add_space_prefix=False) | {"chat_template": template}
        assert recite(own_tokenizer_of(keys), prompt, said, NUMBERS) == expected, said


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_a_string_has_only_tokens_that_print_as_they_count(vocabulary):
    added = {"[PAD1]": UNUSED, "<|end|>": CONTROL, "<|message|>": USER_DEFINED, "éé": USER_DEFINED}
    tokenizer = own_tokenizer_of(vocabulary(added=added))
    rows = len(tokenizer) + 3
    schema = {"type": "string", "minLength": 9, "maxLength": 9}
    vocabulary = schemas.SchemaVocabulary(tokenizer, rows)
    prompt = Prompt(tokenizer.encode("a"))
    logits = np.zeros(rows, np.float32)
    logits[-3 - len(added) :] = 5
    for seed in range(20):
        reasoning = ReasoningTracker(tokenizer, prompt)
        stops = [tokenizer.eos_id]
        held = schemas.SchemaConstraint(vocabulary, schemas.grammar_of(schema), reasoning, stops)
        sampler = Sampler(Sampling(seed=seed), constraint=held)
        tokens = list(iter(lambda s=sampler: s.choose(logits.copy()), tokenizer.eos_id))
        assert max(tokens) < len(tokenizer)
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), schema)


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"const": {1, 2}}, "cannot be read as JSON"),
        ("{}", "must be a JSON object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_prefill(
    path, monkeypatch, schema, cause
):
    requests = requests_of(monkeypatch)
    with pytest.raises(qpack.QpackError, match=cause):
        qpack.LLM(path, "cpu").stream("a", schema=schema)
    assert requests == []


def chain_of(length):
    links = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_a_schema_that_would_overflow_the_stack_is_refused():
    assert schemas.grammar_of(chain_of(50))
    with pytest.raises(qpack.QpackError, match="nested too deeply"):
        schemas.grammar_of(chain_of(5000))


def test_a_schema_that_would_compile_for_minutes_is_refused(monkeypatch):
    monkeypatch.setattr(schemas, "_SECONDS_TO_COMPILE", 0.05)
    with pytest.raises(qpack.QpackError, match="seconds to compile"):
        schemas.grammar_of({"patternProperties": {f"^a{at}$": {} for at in range(2000)}})


def test_generate_prints_only_the_json_and_all_of_it(path, tmp_path):
    file = tmp_path / "schema.json"
    value = "\x9b" + "long " * 30
    file.write_text(json.dumps({"const": value}, indent=1), "utf-8-sig", newline="\r\n")
    words = ("generate", path, "-p", "a", "--schema", file, *ON_CPU)
    assert json.loads(run(*words).stdout) == value
    assert "warning: the answer was cut short (token limit)" in run(*words, "-n", 5).stderr


@pytest.mark.parametrize(
    "text, cause", [("{", "is not JSON"), ("null", "JSON object"), ('{"not": {}}', '"not"')]
)
def test_generate_refuses_a_bad_schema_before_it_opens_the_model(tmp_path, text, cause):
    file = tmp_path / "schema.json"
    file.write_text(text)
    assert cause in refusal("generate", tmp_path / "missing.gguf", "-p", "a", "--schema", file)
