"""`Copying`: keeps a reply's place in a passage of the prompt that it copies with edits."""

from typing import NamedTuple

# An edit may drop up to so many of the passage's tokens, and put in as many others.
_LONGEST_EDIT = 5
# How often the passage's next token is the reply's, by the tokens that have matched since an edit.
_CHANCES = (0.25, 0.5, 0.6, 0.7)


class Copying(NamedTuple):
    """`source` is the position of the passage's next token, and `inserted` counts an edit's."""

    source: int
    matched: int = len(_CHANCES)
    inserted: int = 0

    def after(self, token: int, prompt: list[int]) -> "Copying | None":
        """None once the reply has left the passage."""
        ahead = prompt[self.source : self.source + _LONGEST_EDIT + 1]
        if token in ahead:
            dropped = ahead.index(token)
            return Copying(self.source + dropped + 1, 1 if dropped else self.matched + 1)
        if self.inserted < _LONGEST_EDIT:
            return Copying(self.source, 0, self.inserted + 1)
        return None

    def next_token(self, prompt: list[int]) -> tuple[int, float] | None:
        """The token and its chance. One inserted token is taken to have replaced one."""
        position = self.source + self.inserted
        if self.inserted > 1 or position >= len(prompt):
            return None
        return prompt[position], _CHANCES[min(self.matched, len(_CHANCES) - 1)]
