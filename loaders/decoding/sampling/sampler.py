"""`Sampler`: chooses the tokens of one reply from their logits."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.operators.base import Floats
from .candidates import Candidates
from .options import Sampling
from .penalties import Penalties


class TokenLogprobs(NamedTuple):
    """A chosen token's log-probability, and those of the likeliest tokens, by id and best first.

    They are the model's own, before any bias, penalty, schema or temperature.
    """

    token: int
    logprob: float
    top: dict[int, float]


class Constraint(Protocol):
    """Says which tokens may come next, as it follows a reply."""

    def allowed(self) -> NDArray[np.bool_]: ...

    def add(self, token: int) -> None: ...


class Sampler:
    """With no `sampling`, it takes the likeliest token each time.

    `logprobs` is how many of the likeliest tokens to record beside each one that is chosen.
    """

    def __init__(
        self,
        sampling: Sampling | None = None,
        prompt: Sequence[int] = (),
        suppressed: Sequence[int] = (),
        logprobs: int | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        sampling = sampling or Sampling(temperature=0.0)
        self.suppressed = frozenset(suppressed)
        # For each chosen token, if they were asked for.
        self.logprobs: list[TokenLogprobs] | None = None if logprobs is None else []
        self._sampling = sampling
        self._suppressed = np.array(suppressed, np.intp)
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._top_count = logprobs or 0
        self._constraint = constraint
        self._penalties = Penalties(sampling, prompt) if sampling.has_penalty else None
        self._takes_likeliest = not (sampling.draws or sampling.has_penalty)
        # Whether `choose` only takes the likeliest token that is not `suppressed`.
        self.is_greedy = (
            self._takes_likeliest
            and not sampling.logit_bias
            and logprobs is None
            and constraint is None
        )
        self._random = None
        if sampling.draws:
            self._random = np.random.default_rng(sampling.seed)
            # A seed fixes a random number for each position, whatever the device.
            self._random.random(len(prompt))

    def choose(self, logits: Floats) -> int:
        """The next token of the reply. It overwrites the logits."""
        if self.is_greedy and (likeliest := int(logits.argmax())) not in self.suppressed:
            return likeliest
        with np.errstate(over="ignore", under="ignore"):
            logprobs = None if self.logprobs is None else log_softmax(logits)
            candidates = self.candidates(logits)
            token = candidates.draw(self._random.random() if self._random else 0.0)
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.append(self._describe(token, logprobs))
        if self._penalties:
            self._penalties.add(token)
        if self._constraint:
            self._constraint.add(token)
        return token

    def score(self, token: int, logits: Floats) -> TokenLogprobs:
        """What `choose` would record for a token that is given, such as a prompt's."""
        with np.errstate(under="ignore"):
            return self._describe(token, log_softmax(logits))

    def candidates(self, logits: Floats) -> Candidates:
        """The tokens that `choose` would draw from. It overwrites the logits."""
        candidates = self._allowed(logits)
        if self._takes_likeliest:
            return candidates.likeliest()
        sampling = self._sampling
        for sampler in sampling.samplers:
            match sampler:
                case "penalties" if self._penalties:
                    self._penalties.apply(candidates)
                case "temperature":
                    candidates = candidates.at_temperature(sampling.temperature)
                case "top_k":
                    candidates = candidates.top_k(sampling.top_k)
                case "top_p":
                    candidates = candidates.top_p(sampling.top_p)
                case "min_p":
                    candidates = candidates.min_p(sampling.min_p)
        return candidates

    def _allowed(self, logits: Floats) -> Candidates:
        logits[self._biased] += self._biases
        logits[self._suppressed] = -np.inf
        if self._constraint is None:
            if logits.max() == -np.inf:
                raise QpackError("every token is suppressed, so none can be generated")
            return Candidates(_all_ids(len(logits)), logits)
        ids = np.flatnonzero(self._constraint.allowed())
        logits = logits[ids]
        if logits.max(initial=-np.inf) == -np.inf:
            raise QpackError("the model may generate none of the tokens that the schema allows")
        return Candidates(ids, logits)

    def _describe(self, token: int, logprobs: Floats) -> TokenLogprobs:
        chosen = float(logprobs[token])
        if not self._top_count:
            return TokenLogprobs(token, chosen, {})
        logprobs[self._suppressed] = -np.inf
        best = Candidates(_all_ids(len(logprobs)), logprobs).top_k(self._top_count)
        ranked = best.ids[np.argsort(-best.logits, kind="stable")[: self._top_count]]
        ranked = ranked[np.isfinite(logprobs[ranked])]
        top = dict(zip(ranked.tolist(), logprobs[ranked].tolist(), strict=True))
        return TokenLogprobs(token, chosen, top)


@lru_cache(maxsize=2)
def _all_ids(count: int) -> NDArray[np.intp]:
    return np.arange(count)


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
