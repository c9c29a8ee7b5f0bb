"""Each architecture's decode step for a GPU, against the plain model with no cache."""

import logging

import pytest
import torch

from qpack.hf import from_pretrained
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.decoding.torch_steps import kv_cache, model_step
from qpack.loaders.decoding.torch_steps.capture import THROUGH_THE_HOST
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.loaders.decoding.torch_steps.fused_step import FusedStep
from qpack.loaders.hf.rotary import fixed_context
from tests.support.commands import run
from tests.support.gpus import cuda_device
from tests.support.language_models import IDS, logits_of, mean_divergence, write_model
from tests.support.llama_cpp import Tiny
from tests.support.tiny_architectures import DENSE_AND_MOE, HYBRIDS, tiny_file
from .test_generate import SOME, Recording, greedy

TEXT = IDS.flatten().tolist()
needs_cuda = pytest.mark.skipif(not cuda_device(), reason="needs a GPU or the stand-in runtime")


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """So that caches grow, and the rings of windows of 8 come round, within a few tokens."""
    monkeypatch.setattr(kv_cache, "_LEAST_GROWTH", 16)
    monkeypatch.setattr(model_step, "PREFILL_TOKENS", 8)


def watched(model, capacity, **options):
    """A decoder, and a tensor that each step, replayed or not, leaves its logits in."""
    decoder = Decoder(model, capacity, **options)
    head, choose = decoder._output_layer, decoder._output_layer.choose
    logits = torch.zeros((1, model.config.vocab_size), device=model.device)

    def noting(hidden, *others):
        logits.copy_(head.adjust(head.linear(hidden)))
        return choose(hidden, *others)

    head.choose, decoder._looks_ahead = noting, False
    return decoder, logits


def decoded(decoder, logits, prompt, count):
    steps = [(token, logits.cpu().clone()) for token in decoder.generate(prompt, count)]
    return [token for token, _ in steps], torch.cat([one for _, one in steps])


def plain_logits(model, prompt, tokens):
    return logits_of(model, torch.tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :]


def assert_decodes(model, decoder, logits, prompt, count):
    tokens, found = decoded(decoder, logits, prompt, count)
    expected = plain_logits(model, prompt, tokens)
    assert (found - expected).norm() <= 1e-4 * expected.norm()
    assert tokens == found.argmax(-1).tolist()
    return tokens


@pytest.mark.parametrize("name", DENSE_AND_MOE + HYBRIDS)
def test_steps_and_their_replays_give_the_plain_logits_past_the_window(name):
    model, _ = from_pretrained(tiny_file(name), "cpu")
    decoder, logits = watched(model, 64)
    assert_decodes(model, decoder, logits, TEXT[:29], 6)
    # Recorded at one position, the operators alone must serve for the others.
    next(decoder.generate(TEXT[:4], 1))
    with Recording() as recording:
        decoder.step()
    assert not {op._opname for op, *_ in recording.calls} & THROUGH_THE_HOST
    decoder.step, decoder._reserve = recording.replay, lambda _: None
    assert_decodes(model, decoder, logits, TEXT[3:8], 11)
    assert_decodes(model, decoder, logits, TEXT[8:9], 2)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2", "deepseek_v3", "lfm2", "qwen3_5_text"])
def test_a_kept_cache_gives_the_logits_of_a_new_one(name, monkeypatch):
    model, _ = from_pretrained(tiny_file(name), "cpu")
    (decoder, logits), computed = watched(model, 80, remembers=True), []
    run = decoder._step.run
    decoder._step.run = lambda ids: computed.append(len(ids)) or run(ids)

    def turn(prompt):
        computed.clear()
        return prompt + assert_decodes(model, decoder, logits, prompt, 3), sum(computed[:-2])

    text, _ = turn(TEXT[:20])
    text, count = turn(text + TEXT[20:38])
    assert count == 1 + 18
    # The reply is rewritten; and then the start.
    text, count = turn([*text[:40], 2, 2])
    assert count == (42 - 25 if name in ("gemma2", *HYBRIDS) else 2)
    assert turn([2, *text])[1] == 1 + len(text)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_every_kind_of_step_can_give_every_position(tmp_path, name):
    written, ids = write_model(tmp_path, name), torch.tensor(TEXT[:21])
    model, _ = from_pretrained(written.path, "cpu")
    step = Decoder(model, 64)._step
    with torch.inference_mode():
        step.reserve(len(ids))
        states = [step.run(some, every_position=True) for some in ids.split([17, 1, 3])]
        found = model.lm_head(torch.cat(states))
    torch.testing.assert_close(found, logits_of(written.reference, ids[None])[0], atol=1e-3, rtol=0)


def test_a_step_that_is_interrupted_leaves_no_trace_in_a_recurrent_state():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, _ = from_pretrained(tiny_file("qwen3_5_text"), "cpu")
    decoder, logits = watched(model, 64, remembers=True)
    steps = decoder.generate(TEXT[:20], 2)
    first = next(steps)
    with model.model.layers[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        next(steps)
    assert_decodes(model, decoder, logits, [*TEXT[:20], first], 2)


def test_a_long_rope_follows_the_whole_context():
    model, _ = from_pretrained(tiny_file("phi3"), "cpu")
    tokens, found = decoded(*watched(model, 513), SOME, 2)
    assert mean_divergence(plain_logits(model, SOME, tokens), found) > 1e-3
    with fixed_context(model, 513):
        assert mean_divergence(plain_logits(model, SOME, tokens), found) < 1e-8


@pytest.mark.parametrize("name", ["granite", "gemma2"])
def test_sampling_sees_the_logits_that_the_model_gives(name):
    model, _ = from_pretrained(tiny_file(name), "cpu")
    decoder, seen = Decoder(model, 16, Sampling()), []
    decoder._sampler.choose = lambda scores, _: seen.append(scores) or scores.argmax(-1)
    tokens = list(decoder.generate(SOME, 1))
    torch.testing.assert_close(seen[0], plain_logits(model, SOME, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "qwen2_moe", "qwen3_moe"])
def test_plain_layers_take_the_fused_step_unless_it_would_skip_a_hook(name):
    model, _ = from_pretrained(tiny_file(name), "cpu")
    assert isinstance(Decoder(model, 16)._step, FusedStep)
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, y: -y)
    assert list(Decoder(model, 16).generate(SOME, 3)) == greedy(model, SOME, 3)


def test_rows_that_stand_for_no_token_are_never_chosen(tmp_path):
    model, tokenizer = from_pretrained(write_model(tmp_path, vocab_size=4000).path, "cpu")
    assert max(greedy(model, SOME, 4)) >= len(tokenizer)
    for sampling in (None, Sampling(seed=0)):
        assert max(Decoder(model, 16, sampling).generate(SOME, 4)) < len(tokenizer)


@needs_cuda
@pytest.mark.kernel
@pytest.mark.parametrize("name", [*DENSE_AND_MOE, *HYBRIDS, "other/gemma4_text"])
def test_a_graph_gives_the_cpus_logits(gpu, name):
    path = Tiny(name).path()
    decoder, logits = watched(from_pretrained(path, "cuda", dtype="float16")[0], 16)
    tokens, found = decoded(decoder, logits, TEXT[:7], 4)
    assert decoder.replays_graph and "merge_attention" in gpu.launched
    expected = plain_logits(from_pretrained(path, "cpu")[0], TEXT[:7], tokens)
    assert mean_divergence(expected, found) < 1e-4


@needs_cuda
@pytest.mark.kernel
def test_a_kept_cache_that_grows_is_captured_again(tmp_path):
    written = write_model(tmp_path, num_hidden_layers=1)
    decoder, logits = watched(from_pretrained(written.path, "cuda")[0], 64, remembers=True)
    prompt = SOME + decoded(decoder, logits, SOME, 2)[0] + TEXT[:8]
    first = decoder._graph
    tokens, found = decoded(decoder, logits, prompt, 3)
    assert decoder.replays_graph and decoder._graph is not first
    assert decoder._graph.pool() == first.pool()
    assert mean_divergence(plain_logits(written.reference, prompt, tokens), found) < 1e-4


@needs_cuda
@pytest.mark.kernel
@pytest.mark.parametrize(
    "cross",
    [
        lambda ids: ids.item(),
        lambda ids: ids.cpu(),
        lambda ids: torch.tensor([1], device=ids.device),
        lambda ids: ids[ids > 0],
    ],
    ids=["read", "copy", "new tensor", "mask"],
)
def test_a_step_that_needs_the_host_says_so_and_runs_without_a_graph(tmp_path, monkeypatch, cross):
    path, decode = write_model(tmp_path, num_hidden_layers=1).path, FusedStep.run
    arguments = ("generate", path, "-p", "a", "-n", 3)
    expected = run(*arguments, "--device", "cpu").stdout
    monkeypatch.setattr(FusedStep, "run", lambda step, ids: (cross(ids), decode(step, ids))[1])
    result = run(*arguments)
    assert result.stdout == expected and "as a CUDA graph" not in result.stderr
    assert "warning: LlamaForCausalLM runs without a CUDA graph" in result.stderr


def test_transformers_advice_stays_out_of_a_hybrids_text(gpu):
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.setLevel(logging.NOTSET)
    result = run("generate", tiny_file("lfm2"), "-p", "a", "-n", 1, "--device", "cuda")
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["load", "prompt", "output"]
    assert not logger.isEnabledFor(logging.WARNING)
