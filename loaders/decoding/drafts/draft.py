"""`Draft`: one request's guessed tokens for the next step."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from .acceptance import Acceptance
from .drafter import Drafter, Guess
from .lookup import Lookup

# How often a model's guess is right, before it is made and until that is measured.
_MODEL_PRIOR = 0.8
# From this place in a draft on, a model's guesses are taken to be equally good.
_LAST_DISTINCT_PLACE = 2
# A right guess is worth more than its own token, since the guesses after it depend on it.
_WORTH_OF_A_HIT = 1.5


class _Prediction(NamedTuple):
    """A guess at a place in the draft, which the text will prove right or wrong."""

    place: int
    token: int
    kind: Hashable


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
        self._lookup = Lookup()
        self._acceptance = Acceptance(general)
        self._start = len(text)
        self._predictions: list[_Prediction] = []

    def restart(self) -> None:
        """Learn from the tokens that have joined the text, even of unverified guesses."""
        truth = self._text[self._start :]
        for place, token, kind in self._predictions:
            if place < len(truth) and self.tokens[:place] == truth[:place]:
                self._acceptance.count(kind, token == truth[place])
        self._predictions = []
        self._start = len(self._text)
        self.tokens = []
        self.chance = 1.0
        self.seconds = 0.0
        self.has_asked_model = False

    def extend(self, rate: float, verify_seconds: float, is_probe: bool) -> bool:
        """Add a token, if there is a guess. A probe asks the model, whatever that costs.

        A second is worth `rate` tokens, and the token would add `verify_seconds` to the step.
        """
        found = self._lookup.guess(self._text, self.tokens)
        token = None if found is None else found.token
        chance = 0.0 if found is None else self._predict(found)
        if self.model is not None:
            kind = ("any", found and found.kind, min(len(self.tokens), _LAST_DISTINCT_PLACE))
            model_chance = self._acceptance.chance(kind, max(_MODEL_PRIOR, chance))
            seconds = self.model.seconds(self.tokens)
            gain = min(
                self.chance * (model_chance - chance) * _WORTH_OF_A_HIT,
                self.chance * model_chance - rate * verify_seconds,
            )
            is_worth_it = gain > rate * seconds or (is_probe and not self.tokens)
            if is_worth_it and math.isfinite(seconds):
                self.seconds += seconds
                self.has_asked_model = True
                if guess := self.model.guess(self._text, self.tokens):
                    agrees = None if token is None else token == guess.token
                    token = guess.token
                    chance = self._predict(guess._replace(kind=("model", guess.kind, agrees)))
                    self._predictions.append(_Prediction(len(self.tokens), token, kind))
        if token is None:
            return False
        self.tokens.append(token)
        self.chance *= chance
        return True

    def _predict(self, guess: Guess) -> float:
        """Note the guess for `restart`, and return its chance."""
        self._predictions.append(_Prediction(len(self.tokens), guess.token, guess.kind))
        return self._acceptance.chance(guess.kind, guess.prior)
