"""The NumPy sampler, against transformers, and its penalties, biases and log-probabilities."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import qpack
from qpack.hf import Generator, from_pretrained
from qpack.loaders.decoding.sampling.candidates import Candidates
from qpack.loaders.decoding.sampling.options import Sampling
from qpack.loaders.decoding.sampling.sampler import Sampler
from qpack.loaders.engine.not_finite import are_finite
from tests.loaders.decoding.talking import LETTERS, talker
from tests.support.commands import run, run_json
from tests.support.language_models import write_model

LOGITS = np.float32([0.3, 2.0, -1.0, 1.5, 0.9, -np.inf, 1.1])
OPTIONS = [
    {"temperature": 0.7},
    {"top_k": 3},
    {"top_p": 0.6},
    {"top_p": 0.0},
    {"min_p": 0.3},
    {"top_p": 0.9, "min_p": 0.01},
    {"top_p": 0.3, "min_p": 1e-4},
    {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
]


def candidates(logits, sampling):
    found = Sampler(sampling).candidates(logits.copy())
    return found.ids, found.weights()


def by_transformers(logits, options):
    """The probabilities that `generate` draws from."""
    config = transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=len(logits))
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.register_forward_hook(lambda *_: torch.tensor(logits)[None, None])
    asked = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True, "top_k": 0}
    output = model.generate(
        torch.tensor([[0]]), max_new_tokens=1, use_cache=False, pad_token_id=1, **asked | options
    )
    return output.scores[0][0].double().softmax(-1).numpy()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tokens_are_drawn_as_transformers_would(options):
    expected, draws = by_transformers(LOGITS, options), 2000
    sampler = Sampler(Sampling(**options, seed=1), [0])
    found = Counter(sampler.choose(LOGITS.copy()) for _ in range(draws))
    assert set(found) == set(np.flatnonzero(expected))
    shares = [found[token] / draws for token in range(len(expected))]
    assert shares == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_large_vocabulary_keeps_transformers_tokens_and_sorts_few(options, monkeypatch):
    logits = np.random.default_rng(0).normal(0, 4, 262_144).astype(np.float32)
    expected, sorted_sizes, sort = by_transformers(logits, options), [0], np.sort
    monkeypatch.setattr(np, "sort", lambda values: sorted_sizes.append(len(values)) or sort(values))
    ids, weights = candidates(logits, Sampling(**options))
    assert ids.tolist() == np.flatnonzero(expected).tolist()
    assert np.allclose(weights / weights.sum(), expected[ids], rtol=1e-4, atol=0)
    assert max(sorted_sizes) < len(logits) // 10


def test_top_k_keeps_ties_and_top_p_cuts_among_them():
    logits = np.float32([1, 0, 1, 1, 1])
    for options in ({"top_k": 2}, {"top_p": 0.4}, {"top_p": 0.0}):
        ids, _ = candidates(logits, Sampling(**options))
        assert len(ids) == np.count_nonzero(by_transformers(logits, options)) and 1 not in ids


def test_a_draw_from_many_tokens_follows_their_running_sum():
    logits = np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32)
    logits[:600] = logits[4000:] = -np.inf
    totals = np.exp(logits.astype(np.float64)).cumsum()
    many = Candidates(np.arange(5000), logits)
    for uniform in np.linspace(0, 1, 50, endpoint=False):
        assert many.draw(uniform) == totals.searchsorted(uniform * totals[-1], side="right")
    assert many.draw(np.nextafter(1, 0)) == 3999


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with qpack.LLM(talker(tmp_path_factory.mktemp("talker")), "cpu", activations="exact") as llm:
        yield llm


def logits_for(llm, prompt, reply):
    return torch.from_numpy(llm.logits(prompt + reply.tokens)[len(prompt) - 1 : -1])


@pytest.mark.parametrize("presence, frequency", [(2, 0), (0, 0.4), (-0.5, 0.3)])
def test_openais_penalties_count_the_reply_and_not_the_prompt(llm, presence, frequency):
    prompt = LETTERS
    reply = llm.generate(prompt, 30, presence_penalty=presence, frequency_penalty=frequency)
    for step, logits in enumerate(logits_for(llm, prompt, reply)):
        counts = torch.bincount(torch.tensor(reply.tokens[:step]).long(), minlength=len(logits))
        penalized = logits - counts * frequency - counts.clamp(max=1) * presence
        assert reply.tokens[step] == penalized.argmax()
    assert reply.tokens != llm.generate(prompt, 30).tokens


@pytest.mark.parametrize("window", [0, 1, 5])
def test_the_repetition_penalty_looks_back_over_its_window(llm, window):
    prompt = LETTERS[:8]
    reply = llm.generate(prompt, 30, repetition_penalty=3, repeat_last_n=window)
    penalize = transformers.RepetitionPenaltyLogitsProcessor(3.0)
    for step, logits in enumerate(logits_for(llm, prompt, reply)):
        text = torch.tensor([prompt + reply.tokens[:step]])
        assert (
            reply.tokens[step] == penalize(text[:, text.shape[1] - window :], logits[None]).argmax()
        )
    assert reply.tokens != llm.generate(prompt, 30, repetition_penalty=3).tokens


def test_a_bias_forces_or_bars_a_token(llm):
    first = llm.generate("a", 1).tokens[0]
    assert llm.generate("a", 3, logit_bias={7: 100}).tokens == [7] * 3
    assert llm.generate("a", 3, logit_bias={"7": 100}, top_k=2).tokens == [7] * 3
    for bias in (-100, -np.inf):
        assert first not in llm.generate("a", 20, logit_bias={first: bias}).tokens


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_are_the_models_own_whatever_the_sampling(llm, count):
    prompt = LETTERS[:4]
    options = {"temperature": 2, "seed": 1, "logit_bias": {LETTERS[0]: 3}, "presence_penalty": 1}
    reply = llm.generate(prompt, 6, logprobs=count, **options)
    plain = llm.generate(prompt, 6, **options)
    assert reply.tokens == plain.tokens and plain.logprobs is None
    rows = logits_for(llm, prompt, reply).double().log_softmax(-1)
    for token, found, row in zip(reply.tokens, reply.logprobs, rows, strict=True):
        best = row.topk(count)
        assert (found.token, list(found.top)) == (token, best.indices.tolist())
        expected = [row[token].item(), *best.values.tolist()]
        assert [found.logprob, *found.top.values()] == pytest.approx(expected, abs=1e-4)


def test_logprobs_list_no_token_that_cannot_come():
    sampler = Sampler(suppressed=[1], logprobs=100)
    sampler.choose(LOGITS.copy())
    assert list(sampler.logprobs[0].top) == [3, 6, 4, 0, 2]


def test_a_generator_takes_the_same_options(llm):
    options = {"logprobs": 2, "logit_bias": {LETTERS[0]: 2}, "frequency_penalty": 1}
    reply = Generator(*from_pretrained(llm.report.file, "cpu")).stream("a", 8, **options)
    assert "".join(reply) == llm.generate("a", 8, **options).text != llm.generate("a", 8).text
    assert [entry.token for entry in reply.logprobs] == reply.tokens


def test_closing_a_reply_reaches_its_tokens_before_the_first(llm, monkeypatch):
    tokens = (token for token in LETTERS)
    monkeypatch.setattr(Generator, "_tokens", lambda *_: tokens)
    Generator(*from_pretrained(llm.report.file, "cpu")).stream("a").close()
    assert list(tokens) == []


def test_only_a_plain_argmax_is_greedy():
    assert Sampler().is_greedy and Sampler(Sampling(temperature=0, top_k=5), [1], [2]).is_greedy
    assert not (Sampler(Sampling()).is_greedy or Sampler(logprobs=0).is_greedy)
    assert not Sampler(constraint=object()).is_greedy
    for option in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        assert not Sampler(Sampling(temperature=0, **{option: 2})).is_greedy
    assert not Sampler(Sampling(temperature=0, logit_bias={1: 2})).is_greedy


@pytest.mark.parametrize(
    "name, values",
    [
        ("logprobs", [-1, True, 1.5]),
        ("logit_bias", [[1], {-1: 1}, {10**6: 1}, {"a": 1}, {1: "a"}, {1: np.nan}]),
        ("presence_penalty", [np.nan, np.inf, "1"]),
        ("frequency_penalty", [-np.inf]),
        ("repeat_last_n", [-2, 0.5]),
    ],
)
def test_a_bad_argument_is_named(llm, name, values):
    for value in values:
        with pytest.raises(qpack.QpackError, match=name):
            llm.stream("a", **{name: value})


def test_greedy_takes_the_first_of_the_likeliest_that_are_not_suppressed():
    logits = np.float32([1, 3, 2, 3, 0])
    chosen = [Sampler(suppressed=ids).choose(logits.copy()) for ids in ([], [0], [1], [1, 3])]
    assert chosen == [1, 1, 3, 2]


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_is_found_anywhere(bad):
    logits = np.random.default_rng(0).standard_normal(300, np.float32)
    assert are_finite(logits)
    for place in range(len(logits)):
        assert not are_finite(np.where(np.arange(len(logits)) == place, np.float32(bad), logits))


def test_a_vocabulary_that_is_all_suppressed_is_an_error():
    with pytest.raises(qpack.QpackError, match="every token is suppressed"):
        Sampler(Sampling(), [0], range(len(LOGITS))).choose(LOGITS.copy())


def test_a_seed_repeats_a_text_and_no_seed_does_not(tmp_path):
    path = write_model(tmp_path, metadata={"tokenizer.ggml.eos_token_id": None}).path

    def tokens(*options):
        return run_json("generate", path, "-p", "a", "-n", 12, "--device", "cpu", *options)[
            "tokens"
        ]

    hot = ("--temperature", 2)
    assert tokens(*hot, "--seed", 1) == tokens(*hot, "--seed", 1) != tokens(*hot, "--seed", 2)
    assert tokens(*hot) != tokens(*hot)
    assert tokens() == tokens("--top-k", 1) == tokens("--temperature", 0) == tokens("--min-p", 1)


@pytest.mark.parametrize(
    "option, value",
    [("--temperature", -1), ("--temperature", "nan"), ("--top-p", 2), ("--top-k", -1)],
)
def test_bad_sampling_is_refused(option, value):
    assert option in run("generate", "-p", "a", option, value, status=2).stderr
