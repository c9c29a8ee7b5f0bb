"""Rules that a vocabulary does not list as merges, turned into merges."""

from collections import Counter, defaultdict
from collections.abc import Container

Merge = tuple[str, str]


def implied_merges(scores: dict[str, float]) -> list[Merge]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    # Of equal scores the leftmost wins. In a run of spaces, that is the longest piece so far.
    # Elsewhere no order of merges can say so, and the tokens' order is the likeliest to be right.
    ranked = sorted(
        (-score, 0 if _is_run(token) else index, -len(left), left, right)
        for index, (token, score) in enumerate(scores.items())
        for left, right in halves(token, scores)
    )
    return [(left, right) for *_, left, right in ranked]


def has_contested_ties(merges: list[Merge], scores: dict[str, float]) -> bool:
    """Whether two tokens with one score can compete for the piece between them."""
    ending, starting = defaultdict(set), defaultdict(set)
    sharing = Counter(scores.values())
    for left, right in merges:
        token = left + right
        if token in scores and sharing[scores[token]] > 1 and not _is_run(token):
            ending[scores[token], right].add(token)
            starting[scores[token], left].add(token)
    return any(len(ending[key] | starting[key]) > 1 for key in ending.keys() & starting.keys())


def halves(token: str, known: Container[str]) -> list[Merge]:
    """Each way to cut a token into two others."""
    return [
        (left, token[cut:])
        for cut in range(1, len(token))
        if (left := token[:cut]) in known and token[cut:] in known
    ]


def _is_run(token: str) -> bool:
    return not token.strip(token[0])
