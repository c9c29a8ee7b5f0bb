"""`Session`: a chat's conversation and settings, and the printing of each reply."""

import os
from pathlib import Path
from typing import Any

from qpack.cli.output.display import counted, say_piece, tell
from qpack.cli.output.replies import describe_drafts, say_reply, showing_prefill
from qpack.loaders.decoding.conversation import Conversation
from qpack.loaders.decoding.generation_settings import Defaults
from qpack.loaders.decoding.llm import LLM
from qpack.loaders.decoding.reply import Reply
from qpack.loaders.decoding.request import Usage
from qpack.loaders.decoding.text.prompts import Messages
from .history import HistoryFile, save_chat


class Session:
    """`asked` has the user's arguments for `LLM.stream`. None leaves one to the `defaults`."""

    def __init__(
        self,
        llm: LLM,
        defaults: Defaults,
        asked: dict[str, Any],
        history: HistoryFile | None,
        tells_speed: bool,
    ) -> None:
        self.asked = asked
        self.conversation = Conversation(llm.tokenizer, llm.context, defaults)
        # The drafts of all replies.
        self.usage = Usage()
        self._llm = llm
        self._defaults = defaults
        self._history = history
        self._tells_speed = tells_speed
        self._retries = 0
        # Whether the conversation is no longer the one in the history's file.
        self._is_replaced = False
        if history:
            self.conversation.replace(history.messages)

    def setting(self, name: str) -> Any:
        """The value that an argument of `LLM.stream` has now."""
        defaults = self._defaults.sampling.stated()
        defaults["max_new_tokens"] = self._defaults.max_new_tokens
        defaults["stop"] = self._defaults.stops or None
        return defaults.get(name) if self.asked[name] is None else self.asked[name]

    def replace(self, messages: Messages) -> None:
        self.conversation.replace(messages)
        self._is_replaced = True

    def save(self, path: Path) -> None:
        history = self._history
        if history and os.path.realpath(path) == os.path.realpath(history.path):
            history.save(self.conversation.messages, self._is_replaced)
            self._is_replaced = False
        else:
            save_chat(path, self.conversation.messages)

    def ask(self, text: str) -> None:
        self._answer(self.conversation.with_question(text), self.setting("seed"))

    def retry(self) -> None:
        messages = self.conversation.without_last_reply()
        seed = self.setting("seed")
        self._retries += 1
        # The same seed would give the same reply.
        self._answer(messages, None if seed is None else (seed + self._retries) % 2**64)

    def _answer(self, messages: Messages, seed: int | None) -> None:
        conversation = self.conversation
        reply = None
        try:
            with showing_prefill() as progress:
                count = self.setting("max_new_tokens")
                turn = conversation.prepare(messages, count, self.asked["think"])
                if turn.dropped > conversation.dropped:
                    self._tell_dropped(turn.dropped - conversation.dropped)
                asked: dict[str, Any] = self.asked | {"seed": seed, "progress": progress}
                reply = self._llm.stream(turn.prompt, _defaults=self._defaults, **asked)
                say_reply(reply.pieces())
            stopped_by: str = reply.stopped_by
        except KeyboardInterrupt:
            say_piece("\n")
            stopped_by = "Ctrl-C"
        if stopped_by not in ("end of text", "stop text"):
            tell(f"(cut short: {stopped_by})")
        if reply is None:
            return
        reply.close()
        conversation.finish(turn, reply.message)
        self.usage.drafted_tokens += reply.usage.drafted_tokens
        self.usage.accepted_tokens += reply.usage.accepted_tokens
        if self._tells_speed and reply.tokens:
            self._tell_speed(reply, len(turn.prompt.ids))
        if self._history:
            self.save(self._history.path)

    def _tell_dropped(self, turns: int) -> None:
        has_system = self.conversation.system_messages or self._defaults.system
        kept = ", and kept the system message" if has_system else ""
        tell(f"(the context is full: dropped the oldest {counted(turns, 'turn')}{kept})")

    def _tell_speed(self, reply: Reply, prompt_tokens: int) -> None:
        speed = reply.tokens_per_second or 1 / reply.seconds[0]
        drafts = f"; {describe_drafts(reply.usage)}" if reply.usage.drafted_tokens else ""
        tell(
            f"({counted(len(reply.tokens), 'token')}, {speed:.1f} tokens/s{drafts}; "
            f"{prompt_tokens + len(reply.tokens):,} of {self._llm.context:,} in the context)"
        )
