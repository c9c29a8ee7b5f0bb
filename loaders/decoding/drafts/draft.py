"""`Draft`: one request's guessed tokens for the next step."""

from collections.abc import Callable
from typing import NamedTuple

from .acceptance import Acceptance
from .drafter import Drafter, Guess
from .lookup import Lookup

# How often a model's guess is right, before it is made and until that is measured.
_MODEL_PRIOR = 0.8
# From this place in a draft on, a model's guesses are taken to be equally good.
_LAST_DISTINCT_PLACE = 2
# A right guess is worth more than its own token, since the guesses after it depend on it.
_WORTH_OF_A_HIT = 2.5
# In tokens: the longest that probes pass over a model that keeps being wrong.
_LONGEST_REST = 256


class Prices(NamedTuple):
    """In expected tokens: what a second is worth, and what so many more guesses must bring."""

    of_a_second: float
    of_verifying: dict[int, float]


class _Prediction(NamedTuple):
    """A guess at a place in the draft, which the text will prove right or wrong."""

    place: int
    guess: Guess
    acceptance: Acceptance


class Draft:
    """It grows a token at a time, from the lookup, or from a `model` where that is worth its time.

    `chance` is that of all its `tokens` being accepted.
    """

    def __init__(self, text: list[int], model: Drafter | None, general: Acceptance) -> None:
        self.model = model
        self.tokens: list[int] = []
        self.chance = 1.0
        # The time that the model has taken for these tokens, and whether it was asked at all.
        self.seconds = 0.0
        self.has_asked_model = False
        self._text = text
        self._lookup = Lookup(text)
        self._lookup_acceptance = Acceptance(general)
        self._model_acceptance = Acceptance(general)
        self._start = len(text)
        self._predictions: list[_Prediction] = []
        # The lengths of the text when the model was last asked for its next token, and last right.
        self._asked_at = len(text)
        self._right_at = len(text)

    def restart(self) -> None:
        """Learn from the tokens that have joined the text, even of unverified guesses."""
        truth = self._text[self._start :]
        for place, guess, acceptance in self._predictions:
            if place < len(truth) and self.tokens[:place] == truth[:place]:
                is_right = guess.token == truth[place]
                acceptance.count(guess.kind, guess.prior, is_right)
                if is_right and place == 0 and acceptance is self._model_acceptance:
                    self._right_at = self._start
        self._predictions = []
        self._start = len(self._text)
        self.tokens = []
        self.chance = 1.0
        self.seconds = 0.0
        self.has_asked_model = False

    def extend(self, get_prices: Callable[[], Prices], is_probe: bool) -> bool:
        """Add a token, if there is a guess. A probe asks the model, whatever that costs."""
        guess = self._lookup.guess(self._text, self.tokens)
        chance = 0.0 if guess is None else self._predict(guess, self._lookup_acceptance)
        if self.model is not None:
            models_guess = self._ask(self.model, guess, chance, get_prices(), is_probe)
            if models_guess is not None:
                guess = models_guess
                chance = self._predict(guess, self._model_acceptance)
        if guess is None:
            return False
        self.tokens.append(guess.token)
        self.chance *= chance
        return True

    def _ask(
        self,
        model: Drafter,
        found: Guess | None,
        found_chance: float,
        prices: Prices,
        is_probe: bool,
    ) -> Guess | None:
        """Only if that beats both taking what the lookup has `found` and ending the draft here."""
        place = len(self.tokens)
        situation = ("asked", found and found.kind, min(place, _LAST_DISTINCT_PLACE))
        prior = max(_MODEL_PRIOR, found_chance)
        chance = self._model_acceptance.chance(situation, prior)
        seconds = model.seconds(self.tokens)
        price = prices.of_a_second * seconds
        beats_lookup = self.chance * (chance - found_chance) * _WORTH_OF_A_HIT > price
        beats_ending = any(
            self._expected_tokens(chance, count) > needed + count * price
            for count, needed in prices.of_verifying.items()
        )
        is_probed = is_probe and place == 0 and self._has_rested()
        if not ((beats_lookup and beats_ending) or is_probed):
            return None
        guess = model.guess(self._text, self.tokens)
        if guess is None:
            return None
        self.seconds += seconds
        self.has_asked_model = True
        if place == 0:
            self._asked_at = self._start
        self._predict(Guess(guess.token, situation, prior), self._model_acceptance)
        agrees = found and found.token == guess.token
        return guess._replace(kind=("model", guess.kind, agrees))

    def _has_rested(self) -> bool:
        """A probe makes the model catch up with the text, so it waits as long as it was wrong."""
        wrong_for = self._asked_at - self._right_at
        return self._start - self._asked_at >= min(wrong_for, _LONGEST_REST)

    def _expected_tokens(self, chance: float, count: int) -> float:
        """From `count` more guesses, each with this chance."""
        return self.chance * sum(chance**place for place in range(1, count + 1))

    def _predict(self, guess: Guess, acceptance: Acceptance) -> float:
        """Note the guess for `restart`, and return its chance."""
        self._predictions.append(_Prediction(len(self.tokens), guess, acceptance))
        return acceptance.chance(guess.kind, guess.prior)
