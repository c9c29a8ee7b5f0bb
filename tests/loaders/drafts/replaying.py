"""Replays a known text against the speculator, with a clock that only steps advance."""

from itertools import count

from qpack.loaders.decoding.drafts.drafter import Drafter, Guess


class Oracle(Drafter):
    """A model that takes `seconds` for a guess, which is right at the positions that it `knows`."""

    def __init__(self, whole, knows, seconds):
        self._whole = whole
        self._knows = knows
        self._seconds = seconds

    def guess(self, text, draft):
        position = len(text) + len(draft)
        return Guess(self._whole[position] if self._knows(position) else -1, 0, 0.5)

    def seconds(self, draft):
        return self._seconds


def speed_up(speculator, wholes, start, cost, slow_steps=()):
    """Over no drafts, for requests that share steps. `cost` gives a step's time from its size.

    The speculator sees the `slow_steps` take four times as long, which the result leaves out.
    """
    texts = {}
    for whole in wholes:
        known = whole[:start]
        texts[speculator.new_draft(known, None, True)] = (known, whole)
    seconds = 0
    steps = count()
    while rooms := {
        draft: len(whole) - len(known) - 1
        for draft, (known, whole) in texts.items()
        if len(known) < len(whole)
    }:
        planned = speculator.plan(rooms, 512)
        size = len(rooms) + sum(map(len, planned.values()))
        speculator.times.add(size, cost(size) * (4 if next(steps) in slow_steps else 1))
        seconds += cost(size) + sum(draft.seconds for draft in rooms)
        for draft in rooms:
            known, whole = texts[draft]
            for token in [*planned.get(draft, []), None]:
                known.append(whole[len(known)])
                if known[-1] != token:
                    break
    return (len(wholes[0]) - start) * cost(len(wholes)) / seconds
