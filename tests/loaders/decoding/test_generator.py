"""`qpack.hf.Generator`."""

import peft
import pytest
import torch

import qpack
from qpack.hf import Generator, from_pretrained
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from tests.support.gpus import cuda_device
from tests.support.language_models import FIXTURE, PROMPT, RECITED
from .test_chat import prefills, talker  # noqa: F401
from .test_generate import SOME, Recording

HELLO = [{"role": "user", "content": "b"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def loaded(path):
    return from_pretrained(path, "cpu")


def by_transformers(model, tokenizer, text, count, **options):
    ids = tokenizer(text, return_tensors="pt").input_ids
    output = model.generate(input_ids=ids, max_new_tokens=count, **options)
    return tokenizer.decode(output[0, ids.shape[1] :])


def test_it_streams_a_continuation():
    generator = Generator(*from_pretrained(FIXTURE, "cpu"))
    reply = generator.stream(PROMPT)
    assert [next(reply), next(reply)] == [",", " and"] and reply.text == ", and"
    assert ", and" + "".join(reply) == reply.text == RECITED and reply.stopped_by == "end of text"
    assert "".join(generator.stream(PROMPT, stop=" of")) == ", and none"
    assert list(generator.stream(PROMPT, max_new_tokens=0)) == []


def test_a_call_prefills_only_what_is_new(loaded, prefills):  # noqa: F811
    generator = Generator(*loaded)
    first = generator.stream(HELLO, max_new_tokens=4)
    assert "".join(first) == by_transformers(*loaded, "u:b;a:", 4)
    messages = [*HELLO, first.message, *HELLO]
    second = "".join(generator.stream(messages, 4, repetition_penalty=2))
    assert second == by_transformers(
        *loaded, f"u:b;a:{first.text};u:b;a:", 4, repetition_penalty=2.0
    )
    assert prefills == [len("u:b;a:"), len("x;u:b;a:")]


@pytest.mark.parametrize("penalty", [0.5, 1.3])
def test_the_repetition_penalty_is_transformers(loaded, penalty):
    generator = Generator(*loaded)
    for text in ("abcdefg", "zz"):
        found = "".join(generator.stream(text, 20, repetition_penalty=penalty))
        assert found == by_transformers(*loaded, text, 20, repetition_penalty=penalty)
    assert found != "".join(generator.stream("zz", 20))


def test_a_recorded_step_keeps_the_penalty_up_to_date(torch_steps, loaded):
    decoder = Decoder(loaded[0], 40, Sampling(0.0, repetition_penalty=2.0))
    expected = list(decoder.generate(SOME, 12))
    with Recording() as recording:
        decoder.step()
    decoder.step = recording.replay
    assert list(decoder.generate(SOME, 12)) == expected


def test_sampling_defaults_to_the_generation_config(loaded):
    generator = Generator(*loaded)
    plain, hot = ("".join(generator.stream("a", 12, temperature=t, seed=1)) for t in (None, 5))
    loaded[0].generation_config.update(do_sample=True, temperature=5.0)
    assert "".join(generator.stream("a", 12, seed=1)) == hot != plain
    assert "".join(generator.stream("a", 12, do_sample=False)) == plain


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e39}, {"temperature": 1e-39}, {"top_p": 0}, {"top_k": 10**30}]
    + [{"temperature": 1e-20, "repetition_penalty": penalty} for penalty in (1e-50, 1e50)],
)
def test_extreme_sampling_never_takes_a_suppressed_token(loaded, options):
    loaded[0].generation_config.suppress_tokens = [0, 1, *range(200, 261)]
    reply = Generator(*loaded).stream("a", 8, **options)
    assert "".join(reply) and len(reply.tokens) == 8 and max(reply.tokens) < 200


def test_a_new_call_ends_the_stream_before_it(loaded):
    generator = Generator(*loaded)
    next(first := generator.stream("a", 9))
    second = generator.stream("b", 4)
    with pytest.raises(qpack.QpackError, match="a later call"):
        next(first)
    assert "".join(second) == by_transformers(*loaded, "b", 4)


@pytest.mark.parametrize("target", ["o_proj", "v_proj"])
def test_an_adapter_counts_whenever_it_is_added_or_switched(loaded, target):
    model, tokenizer = loaded
    generator, text = Generator(model, tokenizer), "abcdefg"
    plain = "".join(generator.stream(text, 8))
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(model, config)
    expected = by_transformers(adapted, tokenizer, text, 8)
    for one in (generator, Generator(adapted, tokenizer)):
        assert "".join(one.stream(text, 8)) == expected != plain
    with adapted.disable_adapter():
        assert "".join(generator.stream(text, 8)) == plain


def test_a_content_of_none_is_empty(loaded):
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": None}, *HELLO]
    found = "".join(Generator(*loaded).stream(messages, 4))
    assert found == by_transformers(*loaded, "u:b;a:;u:b;a:", 4)


def test_bad_arguments_are_named(loaded):
    generator = Generator(*loaded, context=8)
    for prompt, options, message in [
        ([], {}, "list of messages"),
        (torch.tensor([1, 2]), {}, "list of messages"),
        ([{"role": "user", "content": b"a"}], {}, "only text"),
        ("a" * 8, {}, "no room in a context of 8"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0.5}, "top_k"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"seed": -1}, "seed"),
    ]:
        with pytest.raises(qpack.QpackError, match=message):
            generator.stream(prompt, **options)
    with pytest.raises(qpack.QpackError, match="must come from"):
        Generator(*loaded[::-1])
    with pytest.warns(qpack.QpackWarning, match="the context is 64"):
        assert Generator(*loaded, context=65).context == 64


@pytest.mark.skipif(not cuda_device(), reason="needs a GPU or the stand-in runtime")
@pytest.mark.kernel
def test_the_graph_follows_a_change_of_sampling(tmp_path):
    path = talker(tmp_path, num_hidden_layers=1)
    on_gpu, on_cpu = (Generator(*from_pretrained(path, one)) for one in ("cuda", "cpu"))
    texts = set()
    for options in ({}, {"repetition_penalty": 0.01}):
        texts.add(text := "".join(on_gpu.stream("abc", 3, **options)))
        assert text == "".join(on_cpu.stream("abc", 3, **options)) and on_gpu._replays_graph
    assert len(texts) == 2
