"""How many tokens are drafted, for texts and step times that are made up."""

import numpy as np
import pytest

from qpack.loaders.decoding.drafts.lookup import Lookup
from qpack.loaders.decoding.drafts.speculator import Speculator
from qpack.loaders.decoding.drafts.timing import StepTimes
from .replaying import Oracle, speed_up


def cheap(tokens):
    return 1 + 0.12 * (tokens - 1)


def dear(tokens):
    """As in an MoE, which reads more experts for each token."""
    return 1 + 0.7 * (tokens - 1)


def with_a_jump(tokens):
    return 1 if tokens == 1 else 1.9 + 0.05 * tokens


def random_text(length, vocabulary, seed=0):
    return np.random.default_rng(seed).integers(0, vocabulary, length).tolist()


def with_model(whole, knows, seconds):
    return Speculator(lambda _: Oracle(whole, knows, seconds))


@pytest.mark.parametrize(
    "text, draft, token",
    [
        ([1, 2, 3, 9, 2, 4, 1, 2], [], 3),
        ([5, 1, 5, 2, 7, 5], [], 2),
        ([5, 1, 6, 5, 1, 7, 5, 2, 8, 5], [], 1),
        ([7, 7], [7, 7], 7),
        ([1, 2, 262143], [8, 2], 262143),
        ([1], [2, 3, 2], 3),
    ],
)
def test_the_lookup_follows_the_longest_the_most_and_the_latest_matches(text, draft, token):
    assert Lookup([]).guess(text, draft).token == token
    assert Lookup([]).guess([*text, 99], []) is None


def test_the_lookup_is_surer_the_longer_its_matches_are_and_the_more_they_agree():
    texts = [
        [1, 7, 1, 8, 1, 9, 1],
        [1, 9, 1],
        [3, 2, 1, 9, 3, 2, 1],
        [3, 2, 1, 9, 4, 3, 2, 1, 9, 5, 3, 2, 1],
    ]
    priors = [Lookup([]).guess(text, []).prior for text in texts]
    assert priors == sorted(set(priors))


@pytest.mark.parametrize(
    "edited, token",
    [([900], 121), ([900, 122], 123), ([900, 901, 120], 121), ([123], 124)],
    ids=["replaced", "two replaced", "inserted", "dropped"],
)
def test_a_passage_that_is_copied_is_followed_past_an_edit(edited, token):
    """Each of its tokens also stands later in the prompt, with another after it."""
    prompt = [*range(100, 140), *range(139, 99, -1)]
    lookup = Lookup(prompt)
    text = prompt.copy()
    for copied in [*range(100, 120), *edited]:
        text.append(copied)
        guess = lookup.guess(text, [])
    assert guess.token == token


def test_a_long_match_is_found_behind_many_short_ones():
    short_ones = [token for other in range(100, 150) for token in (1, other)]
    assert Lookup([]).guess([4, 3, 2, 1, 9, *short_ones, 4, 3, 2, 1], []).token == 9


@pytest.mark.parametrize("cost", [cheap, dear, with_a_jump])
@pytest.mark.parametrize("vocabulary", [8, 200, 50_000])
def test_a_text_with_nothing_to_look_up_loses_next_to_nothing(cost, vocabulary):
    assert speed_up(Speculator(), [random_text(400, vocabulary)], 100, cost) > 0.97


@pytest.mark.parametrize("cost, least", [(cheap, 4.5), (dear, 1.25), (with_a_jump, 4.5)])
def test_a_text_that_is_copied_gets_most_of_what_the_step_times_allow(cost, least):
    assert speed_up(Speculator(), [random_text(300, 50_000) * 2], 300, cost) > least


def test_a_model_that_is_wrong_is_only_probed_and_is_taken_up_once_it_is_right():
    whole = random_text(1500, 50_000)
    assert speed_up(with_model(whole, lambda _: False, 0.2), [whole], 10, cheap) > 0.97
    improving = with_model(whole, lambda position: position > 300, 0.1)
    assert speed_up(improving, [whole], 10, cheap) > 1.7


def test_a_model_that_stays_wrong_is_soon_given_up_and_then_probed_ever_less():
    whole = random_text(1000, 50_000)
    asked = []
    speed_up(with_model(whole, asked.append, 0.15), [whole], 10, cheap)
    assert sum(position < 100 for position in asked) < 20
    assert 0 < sum(position > 500 for position in asked) < 4


def test_a_model_that_is_as_slow_as_the_large_one_is_not_asked():
    whole = random_text(400, 50_000)
    assert (
        speed_up(with_model(whole, lambda position: position % 3, 1.0), [whole], 10, cheap) > 0.97
    )


def test_drafts_give_way_where_other_requests_fill_the_step():
    """Four tokens cost no more than one, and each one after them costs its own time."""

    def cost(tokens):
        return max(tokens / 4, 1)

    wholes = [random_text(400, 3, seed) for seed in range(6)]
    assert speed_up(Speculator(), wholes[:1], 100, cost) > 1.3
    assert speed_up(Speculator(), wholes, 100, cost) > 0.95


def test_a_slower_machine_slows_the_sizes_that_it_has_not_run_since():
    times = StepTimes(warm_ups=1)
    for tokens, seconds in [(1, 50), (4, 50), *[(1, 1), (4, 1.5)] * 3, *[(1, 2)] * 30]:
        times.add(tokens, seconds)
    assert times.seconds([1, 4]) == pytest.approx({1: 2, 4: 3})


@pytest.mark.parametrize("length", [1, 3, 8])
@pytest.mark.parametrize("knows_all", [True, False], ids=["a copy", "a fair model"])
def test_a_slow_spell_at_any_early_step_does_not_spoil_the_later_ones(length, knows_all):
    whole = random_text(600, 50_000)

    def with_delays(slow_steps):
        knows = np.random.default_rng(1).random(len(whole) + 20) < 0.8
        speculator = with_model(whole, lambda position: knows_all or knows[position], 0.05)
        return speed_up(speculator, [whole], 10, cheap, slow_steps)

    undisturbed = with_delays(())
    for first in range(30):
        assert with_delays(range(first, first + length)) > 0.85 * undisturbed, first
