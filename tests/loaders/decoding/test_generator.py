"""`qpack.hf.Generator`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter

import qpack
from qpack.hf import Generator, from_pretrained
from qpack.loaders.decoding import generator as generator_module
from qpack.loaders.hf.rotary import fixed_context
from tests.loaders.decoding.talking import by_transformers, talker
from tests.support.language_models import FIXTURE, IDS, PROMPT, RECITED, greedy, logits_of
from tests.support.tiny_architectures import DENSE_AND_MOE, HYBRIDS, tiny_file
from .interrupts import interrupt_everywhere

TEXT = IDS.flatten().tolist()
HELLO = [{"role": "user", "content": "b"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def loaded(path):
    return from_pretrained(path, "cpu")


def tokens_of(generator, prompt=TEXT[:20], count=8, **options):
    reply = generator.stream(prompt, count, **options)
    list(reply)
    return reply.tokens


def prefilled(generator, prompt, count=3):
    """The reply's tokens, and how many of the prompt's had to run."""
    totals = []
    tokens = tokens_of(generator, prompt, count, progress=lambda _, total: totals.append(total))
    return tokens, totals[-1]


def never_stopping(name):
    model, tokenizer = from_pretrained(tiny_file(name), "cpu")
    model.generation_config.update(eos_token_id=None, suppress_tokens=None)
    return model, tokenizer


def with_lora(model, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    return peft.get_peft_model(model, config).eval()


def test_it_streams_a_continuation():
    generator = Generator(*from_pretrained(FIXTURE, "cpu"))
    reply = generator.stream(PROMPT)
    assert [next(reply), next(reply)] == [",", " and"] and reply.text == ", and"
    assert ", and" + "".join(reply) == reply.text == RECITED and reply.stopped_by == "end of text"
    assert "".join(generator.stream(PROMPT, stop=" of")) == ", and none"
    assert list(generator.stream(PROMPT, max_new_tokens=0)) == []


def test_a_call_prefills_only_what_is_new(loaded):
    generator, prefills = Generator(*loaded), []

    def note(done, total):
        if done == total:
            prefills.append(total)

    first = generator.stream(HELLO, max_new_tokens=4, progress=note)
    assert "".join(first) == by_transformers(*loaded, "u:b;a:", 4)
    messages = [*HELLO, first.message, *HELLO]
    second = "".join(generator.stream(messages, 4, repetition_penalty=2, progress=note))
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


@pytest.mark.parametrize("name", DENSE_AND_MOE + HYBRIDS)
def test_a_kept_cache_gives_the_tokens_of_no_cache(name, monkeypatch):
    monkeypatch.setattr(generator_module, "_PREFILL_TOKENS", 7)
    model, tokenizer = never_stopping(name)
    generator = Generator(model, tokenizer, context=80)

    def turn(prompt):
        tokens, count = prefilled(generator, prompt)
        assert tokens == greedy(model, prompt, 3)
        return prompt + tokens, count

    text, _ = turn(TEXT[:20])
    text, count = turn(text + TEXT[20:38])
    assert count == 1 + 18
    # The reply is rewritten, which a window or a recurrent state follows from its checkpoint.
    text, count = turn([*text[:40], 2, 2])
    assert count == (42 - 25 if generator._kept._forgetful else 2)
    assert turn([2, *text])[1] == 1 + len(text)


def hotswap(model, path, folder):
    with_lora(from_pretrained(path, "cpu")[0], 1).save_pretrained(
        folder, save_embedding_layers=False
    )
    hotswap_adapter(model, str(folder), "default", torch_device="cpu")


def fused_step(model, *_):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW(trained, lr=0.1, fused=True).step()


def first_layer(model):
    return model.get_base_model().model.layers[0]


def replace_forward(model, *_):
    first_layer(model).mlp.forward = torch.neg


CHANGES = {
    "hotswap": hotswap,
    "fused optimizer": fused_step,
    "data": lambda model, *_: first_layer(model).input_layernorm.weight.data.mul_(-2),
    "buffer": lambda model, *_: model.get_base_model().model.rotary_emb.inv_freq.data.mul_(5),
    "attribute": lambda model, *_: setattr(first_layer(model).self_attn, "scaling", 2.0),
    "scale": lambda model, *_: first_layer(model).self_attn.v_proj.set_scale("default", -1),
    "hook": lambda model, *_: first_layer(model).mlp.register_forward_hook(lambda *args: -args[2]),
    "forward": replace_forward,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_cache_follows_any_change_to_the_model(loaded, path, tmp_path, change):
    model = with_lora(loaded[0])
    generator = Generator(model, loaded[1])
    before, _ = prefilled(generator, TEXT[:20], 8)
    assert prefilled(generator, TEXT[:20], 8) == (before, 1)
    CHANGES[change](model, path, tmp_path)
    expected = greedy(model, TEXT[:20], 8)
    assert prefilled(generator, TEXT[:20], 8) == (expected, 20) and expected != before


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_may_have_a_state_of_its_own(loaded, is_global):
    model, factor = loaded[0], 1
    mlp = model.model.layers[0].mlp

    def steer(module, _, output):
        return factor * output if module is mlp else None

    everywhere = torch.nn.modules.module.register_module_forward_hook
    with (everywhere if is_global else mlp.register_forward_hook)(steer):
        generator = Generator(*loaded)
        before, factor = tokens_of(generator), -3
        assert tokens_of(generator) == greedy(model, TEXT[:20], 8) != before


def test_a_change_that_lasts_for_part_of_a_stream_leaves_no_trace(loaded):
    model = with_lora(loaded[0])
    generator = Generator(model, loaded[1])
    next(reply := generator.stream(TEXT[:4], 12))
    with model.disable_adapter():
        list(reply)
    text = TEXT[:4] + reply.tokens
    assert prefilled(generator, text) == (greedy(model, text, 3), len(text))


def test_hooks_on_the_body_and_on_the_logits_count(loaded):
    def negate(_, __, outputs):
        outputs.last_hidden_state = -outputs.last_hidden_state

    model, plain = loaded[0], tokens_of(Generator(*loaded))

    def bar(_, __, logits):
        return logits.index_fill(-1, torch.tensor(plain[0]), -torch.inf)

    for module, hook in [(model.model, negate), (model.lm_head, bar)]:
        with module.register_forward_hook(hook):
            assert tokens_of(Generator(*loaded)) == greedy(model, TEXT[:20], 8) != plain
    with (
        model.lm_head.register_forward_hook(lambda *args: args[2] * torch.nan),
        pytest.raises(qpack.QpackError, match="not finite"),
    ):
        tokens_of(Generator(*loaded))


def test_threads_may_share_a_model_with_long_rope():
    model, tokenizer = never_stopping("phi3")
    contexts, before = [64, 1024], logits_of(model)
    expected = []
    for context in contexts:
        with fixed_context(model, context):
            expected.append(greedy(model, TEXT, 3))
    assert expected[0] != expected[1]
    # Steps that could overlap would meet here.
    meeting, met = threading.Barrier(2), []

    def meet(*_):
        with suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.5))

    def answer(context):
        return tokens_of(Generator(model, tokenizer, context=context), TEXT, 3)

    with model.model.embed_tokens.register_forward_pre_hook(meet), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, contexts)) == expected and not met
    assert logits_of(model).equal(before)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2"])
def test_ctrl_c_at_any_call_leaves_it_right(name):
    model, tokenizer = never_stopping(name)
    generator = Generator(model, tokenizer, context=80)
    first, second = TEXT[:24], TEXT[:20] + TEXT[28:]
    expected = greedy(model, second, 2)
    for interrupting in interrupt_everywhere("qpack.loaders.decoding.generator"):
        tokens_of(generator, first, 1)
        with interrupting:
            tokens_of(generator, second, 2)
        assert tokens_of(generator, second, 2) == expected


def test_a_gpu_gives_the_cpus_text(gpu, tmp_path):
    path = talker(tmp_path, num_hidden_layers=1)
    on_gpu, on_cpu = (Generator(*from_pretrained(path, device)) for device in ("cuda", "cpu"))
    first = tokens_of(on_cpu, TEXT[:3], 2)
    assert tokens_of(on_gpu, TEXT[:3], 2) == first
    assert prefilled(on_gpu, TEXT[:4], 1) == prefilled(on_cpu, TEXT[:4], 1)
