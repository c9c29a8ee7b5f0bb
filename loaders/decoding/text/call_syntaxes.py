"""The ways in which models write tool calls, as data for transformers' `ResponseParser`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .markers import BLOCK_CALL, BLOCK_END

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_NAME = r"(?P<name>[^\s<>\[\]{}\"]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class CallSyntax:
    """One or more calls lie between `opener` and `closer`, or the reply's end if that is empty.

    Within that section, `start` and `end` are regexes around each call, whose `content` the library
    reads with `content_args`. If `start` has no group for the name, the content has it.
    """

    opener: str
    closer: str
    start: str
    end: str = r"\Z"
    content: Literal["json", "xml-inline", "text"] = "json"
    content_args: Mapping[str, object] = field(default_factory=dict)
    # With no marker of its own, it is a call only as the whole answer, and of a known function.
    is_bare: bool = False

    def response_template(self) -> dict[str, object]:
        """What is in no call goes to "rest", and so shows that the section is malformed."""
        calls = {
            "open_pattern": self.start,
            "close_pattern": self.end,
            "content": self.content,
            "content_args": self.content_args,
            "repeats": True,
        }
        if "(?P<name>" in self.start:
            calls["transform"] = _NAMED
        rest = {"content": "text", "repeats": True}
        return {"start_anchor_pattern": r"\A", "fields": {"calls": calls, "rest": rest}}


def _json(opener: str, closer: str = "") -> CallSyntax:
    """An object with a name and arguments, or a list of those."""
    end = rf"(?:{re.escape(closer)})?\Z"
    return CallSyntax(opener, closer, start=re.escape(opener), end=end)


def _tags(opener: str, closer: str, start: str, end: str, before: str, after: str) -> CallSyntax:
    """Each argument is text between the regexes `before`, which has the group "key", and `after`.

    The library skips what is not a whole argument, so a call starts only if all of it is sound.
    """
    any_before = before.replace("(?P<key>", "(?:")
    argument = rf"(?>\s*{any_before}(?:(?!{any_before}).)*?{after})"
    pattern = {"tag_pattern": rf"{before}(?P<value>.*?){after}"}
    whole_start = rf"{start}(?={argument}*\s*{end})"
    return CallSyntax(opener, closer, whole_start, end, "xml-inline", pattern)


def _functions(tag: str) -> CallSyntax:
    before = r"<parameter=(?P<key>[^>\n]+)>\n?"
    start = f"<function={_NAME}>"
    return _tags(f"<{tag}>", f"</{tag}>", start, "</function>", before, r"\n?</parameter>")


def _invocations(tag: str, prefix: str = "") -> CallSyntax:
    start = f'<{prefix}invoke name="{_NAME}">'
    before = rf'<{prefix}parameter name="(?P<key>[^"]+)"(?: string="\w+")?>'
    after = f"</{prefix}parameter>"
    return _tags(f"<{tag}>", f"</{tag}>", start, f"</{prefix}invoke>", before, after)


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


def _deepseek_calls(start: str, end: str = "") -> CallSyntax:
    return CallSyntax(
        _deepseek("tool calls begin"),
        _deepseek("tool calls end"),
        start=_deepseek("tool call begin") + start,
        end=end + _deepseek("tool call end"),
    )


# Llama 3's, and the form in which a JSON schema forces a call.
BARE_JSON = CallSyntax("{", "", start=r"\A", is_bare=True)
# A `Separator` writes the header of each of gpt-oss's calls in this form.
HARMONY_OPENER = "<|channel|>commentary to=functions."

CALL_SYNTAXES = {
    "Hermes, Qwen2.5, Qwen3, Granite 4": _json("<tool_call>", "</tool_call>"),
    "Qwen3-Coder, Qwen3.5": _functions("tool_call"),
    "GLM": _tags(
        "<tool_call>",
        "</tool_call>",
        start=rf"<tool_call>\s*{_NAME}",
        end="</tool_call>",
        before=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        after="</arg_value>",
    ),
    "Gemma 4": CallSyntax(
        "<|tool_call>",
        "<tool_call|>",
        start=rf"<\|tool_call>call:{_NAME}",
        end=r"(?:<tool_call\|>)?\Z",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    "Mistral Nemo": _json("[TOOL_CALLS]"),
    "Mistral Small": CallSyntax(
        "[TOOL_CALLS]",
        "",
        start=rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
        end=r"(?=\[TOOL_CALLS\])|\Z",
    ),
    "Granite 3": _json("<|tool_call|>"),
    "DeepSeek-V3.1": _deepseek_calls(_NAME + _deepseek("tool sep")),
    "DeepSeek-V3, R1": _deepseek_calls(rf"function{_deepseek('tool sep')}{_NAME}\s*```json", "```"),
    "DeepSeek-V3.2": _invocations(f"{_BAR}DSML{_BAR}function_calls", f"{_BAR}DSML{_BAR}"),
    "DeepSeek-V4": _invocations(f"{_BAR}DSML{_BAR}tool_calls", f"{_BAR}DSML{_BAR}"),
    "Harmony, of gpt-oss": CallSyntax(
        HARMONY_OPENER,
        "",
        start=rf"{re.escape(HARMONY_OPENER)}{_NAME}<\|message\|>",
        end=rf"(?={re.escape(HARMONY_OPENER)})|\Z",
    ),
    # The text is a Python list of calls, which transformers 5.17 cannot read.
    "LFM2": CallSyntax(
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        start=r"<\|tool_call_start\|>",
        end=r"(?:<\|tool_call_end\|>)?\Z",
        content="text",
    ),
    "Kimi K2": CallSyntax(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        start=rf"<\|tool_call_begin\|>\s*functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
        end=r"<\|tool_call_end\|>",
    ),
    "MiniMax-M2": _invocations("minimax:tool_call"),
    "Seed-OSS": _functions("seed:tool_call"),
    "MiniCPM5": _tags(
        '<function name="',
        "</function>",
        start=f'<function name="{_NAME}">',
        end="</function>",
        before=r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[)?',
        after=r"(?:\]\]>)?</param>",
    ),
    "Functionary": CallSyntax(
        "<function=", "</function>", start=f"<function={_NAME}>", end=r"(?:</function>)?\Z"
    ),
    "Inkling": _json(BLOCK_CALL, BLOCK_END),
    "Command R7B": _json("<|START_ACTION|>", "<|END_ACTION|>"),
    "Nemotron Nano 2": _json("<TOOLCALL>", "</TOOLCALL>"),
    "Apriel": _json("<tool_calls>", "</tool_calls>"),
    "GigaChat 3.1": _json("<|function_call|>"),
    "FireFunction": _json("functools"),
    "Llama 3": BARE_JSON,
}
