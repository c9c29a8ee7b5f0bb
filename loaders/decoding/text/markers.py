"""The markers with which models set their reasoning apart."""

import re
from dataclasses import dataclass, field

from qpack.loaders.models.chat.messages import REASONING_FIELDS, Message
from qpack.loaders.models.tokenizer.interface import Tokenizer

# The markers that open reasoning, each with the one that closes it.
_ENCLOSURES = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel>": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
}
# gpt-oss writes messages: <|start|>assistant<|channel|>analysis<|message|>...<|end|>.
START = "<|start|>"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
HARMONY_MARKERS = (START, CHANNEL, MESSAGE, END)
# Inkling writes blocks: <|message_model|><|content_thinking|>...<|end_message|>.
BLOCK_START = "<|message_model|>"
BLOCK_THINKING = "<|content_thinking|>"
BLOCK_CALL = "<|content_invoke_tool_json|>"
BLOCK_END = "<|end_message|>"
BLOCK_MARKERS = (BLOCK_START, BLOCK_THINKING, "<|content_text|>", BLOCK_CALL, BLOCK_END)


@dataclass(frozen=True)
class Markers:
    """How a model marks its reasoning. `controls` are the markers that decoding would leave out."""

    enclosures: dict[str, str] = field(default_factory=dict, hash=False)
    has_channels: bool = False
    controls: dict[int, str] = field(default_factory=dict, hash=False)
    takes_blocks: bool = False
    writes_blocks: bool = False

    @property
    def spellings(self) -> set[str]:
        spellings = {*self.enclosures, *self.enclosures.values()}
        if self.has_channels:
            spellings.update(HARMONY_MARKERS)
        if self.writes_blocks:
            spellings.update(BLOCK_MARKERS)
        return spellings

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Markers":
        templates = tokenizer.chat_template or ""
        template = templates if isinstance(templates, str) else "".join(templates.values())

        def is_known(marker: str) -> bool:
            return marker in template or tokenizer.has_token(marker)

        enclosures = {start: end for start, end in _ENCLOSURES.items() if is_known(end)}
        has_channels = is_known(CHANNEL) and is_known(MESSAGE)
        writes_blocks = all(map(is_known, BLOCK_MARKERS))
        names = Markers(enclosures, has_channels, writes_blocks=writes_blocks).spellings
        controls = {
            index: token for index, token in tokenizer.control_tokens().items() if token in names
        }
        # Mistral's templates take reasoning as a block of the content.
        takes_blocks = "[THINK]" in enclosures and bool(re.search("== *.thinking.", template))
        return Markers(enclosures, has_channels, controls, takes_blocks, writes_blocks)

    def message(self, reasoning: str, answer: str) -> Message:
        """A reply as a message for the chat template, which decides whether to keep `reasoning`."""
        if reasoning and self.takes_blocks:
            blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]
            return {"role": "assistant", "content": blocks}
        fields = REASONING_FIELDS if reasoning else ()
        return {"role": "assistant", "content": answer} | dict.fromkeys(fields, reasoning)
