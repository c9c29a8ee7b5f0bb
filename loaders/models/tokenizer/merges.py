"""BPE merges: those that a file lists, and those that SentencePiece's scores imply."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from functools import cache, partial
from itertools import pairwise

Merge = tuple[str, str]


def split_merge(line: str, known: Container[str]) -> Merge | None:
    """A file's merge, such as "a b", or None if its halves or their sum are not `known` tokens."""
    cut = line.find(" ", 1)
    left = line[:cut]
    right = line[cut + 1 :]
    fits = cut > 0 and left in known and right in known and left + right in known
    return (left, right) if fits else None


def fitting_merges(lines: Iterable[str], known: Container[str]) -> list[Merge]:
    """If a merge is listed twice, its first position counts."""
    return [merge for line in dict.fromkeys(lines) if (merge := split_merge(line, known))]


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
    ending = defaultdict(set)
    starting = defaultdict(set)
    sharing = Counter(scores.values())
    for left, right in merges:
        token = left + right
        if token in scores and sharing[scores[token]] > 1 and not _is_run(token):
            ending[scores[token], right].add(token)
            starting[scores[token], left].add(token)
    return any(len(ending[key] | starting[key]) > 1 for key in ending.keys() & starting.keys())


def merge_by_score(
    symbols: list[str], scores: dict[str, float], unmergeable: Container[int]
) -> dict[int, str]:
    """SentencePiece's own merging. Each piece is given by the position of its first symbol.

    The symbols at the `unmergeable` positions stay as they are, and all others are characters.
    """
    # Nothing merges across two characters that are neighbours in no token. That leaves short words,
    # most of which repeat.
    neighbours = {token[at : at + 2] for token in scores for at in range(len(token) - 1)}
    cuts = [
        at
        for at, (left, right) in enumerate(pairwise(symbols), start=1)
        if left + right not in neighbours or at - 1 in unmergeable or at in unmergeable
    ]
    merge_word = cache(partial(_merge_word, scores))
    return {
        start + offset: piece
        for start, end in pairwise([0, *cuts, len(symbols)])
        for offset, piece in merge_word(tuple(symbols[start:end])).items()
    }


def _merge_word(scores: dict[str, float], symbols: tuple[str, ...]) -> dict[int, str]:
    """Keep joining the neighbours with the best score, and of equals the leftmost."""
    pieces = dict(enumerate(symbols))
    after = {at: at + 1 for at in pieces}
    before = {at: at - 1 for at in pieces}
    queue: list[tuple[float, int, str]] = []

    def joined(left: int) -> str:
        if left not in pieces or after[left] not in pieces:
            return ""
        return pieces[left] + pieces[after[left]]

    def offer(left: int) -> None:
        if (token := joined(left)) and token in scores:
            heapq.heappush(queue, (-scores[token], left, token))

    for at in range(len(symbols)):
        offer(at)
    while queue:
        _, left, token = heapq.heappop(queue)
        if joined(left) == token:
            right = after[left]
            pieces[left] = token
            del pieces[right]
            after[left] = after[right]
            before[after[left]] = left
            offer(before[left])
            offer(left)
    return pieces


def halves(token: str, known: Container[str]) -> list[Merge]:
    """Every way to split a token into two `known` tokens."""
    return [
        (left, token[cut:])
        for cut in range(1, len(token))
        if (left := token[:cut]) in known and token[cut:] in known
    ]


def _is_run(token: str) -> bool:
    return not token.strip(token[0])
