"""Derives BPE merges from a SentencePiece vocabulary, which has only scores."""

from collections import Counter, defaultdict
from collections.abc import Container

Merge = tuple[str, str]


def implied_merges(scores: dict[str, float]) -> list[Merge]:
    """Merges that imitate SentencePiece, which joins the adjacent pair with the best score."""
    # SentencePiece breaks ties leftmost first. In a run such as spaces, that means extending the
    # longest piece. Elsewhere no merge order can express it, and token order is the best guess.
    ranked = sorted(
        (-score, 0 if _is_run(token) else index, -len(left), left, right)
        for index, (token, score) in enumerate(scores.items())
        for left, right in halves(token, scores)
    )
    return [(left, right) for *_, left, right in ranked]


def has_contested_ties(merges: list[Merge], scores: dict[str, float]) -> bool:
    """Whether two merges with equal scores can compete for the same middle piece."""
    ending, starting = defaultdict(set), defaultdict(set)
    sharing = Counter(scores.values())
    for left, right in merges:
        token = left + right
        if token in scores and sharing[scores[token]] > 1 and not _is_run(token):
            ending[scores[token], right].add(token)
            starting[scores[token], left].add(token)
    return any(len(ending[key] | starting[key]) > 1 for key in ending.keys() & starting.keys())


def halves(token: str, known: Container[str]) -> list[Merge]:
    """Every way to split a token into two `known` tokens."""
    return [
        (left, token[cut:])
        for cut in range(1, len(token))
        if (left := token[:cut]) in known and token[cut:] in known
    ]


def _is_run(token: str) -> bool:
    return not token.strip(token[0])
