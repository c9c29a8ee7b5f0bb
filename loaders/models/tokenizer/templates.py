"""Reads a GGUF's chat templates, as Jinja that renders the whole prompt, including BOS."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qpack.format_spec.base.errors import Wording, option
from qpack.loaders.models.header import Header

if TYPE_CHECKING:
    from .interface import Tokenizer

_KEY = "tokenizer.chat_template"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"


@dataclass(frozen=True)
class _Format:
    """A chat format that a file may give by name. ROLE and TEXT are placeholders for a message."""

    turn: str
    reply: str = ""
    system: str | None = None
    assistant: str | None = None
    trims: bool = False
    # The user's turn after a system message, if that message has begun it.
    after_system: str | None = None

    def jinja(self) -> str:
        def written(turn: str | None) -> str:
            text = "message.content|trim" if self.trims else "message.content"
            fields = {"ROLE": "message.role", "TEXT": text}
            parts = filter(None, re.split("(ROLE|TEXT)", turn or self.turn))
            return "".join(f"{{{{ {fields.get(part) or _literal(part)} }}}}" for part in parts)

        return (
            "{% for message in messages %}"
            f"{{% if message.role == 'system' %}}{written(self.system)}"
            f"{{% elif message.role == 'assistant' %}}{written(self.assistant)}"
            "{% elif not loop.first and loop.previtem.role == 'system' %}"
            f"{written(self.after_system)}"
            f"{{% else %}}{written(self.turn)}{{% endif %}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{{{{ {_literal(self.reply)} }}}}{{% endif %}}"
        )


def _headed(header: str, end: str, trims: bool = False) -> _Format:
    return _Format(f"{header}TEXT{end}", header.replace("ROLE", "assistant"), trims=trims)


def _mistral(space: str) -> _Format:
    system = f"[SYSTEM_PROMPT]{space}TEXT[/SYSTEM_PROMPT]"
    return _Format(f"[INST]{space}TEXT[/INST]", system=system, assistant=f"{space}TEXT</s>")


FORMATS = {
    "chatml": _headed("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "llama3": _headed("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", trims=True),
    "phi3": _headed("<|ROLE|>\n", "<|end|>\n"),
    "phi4": _headed("<|im_start|>ROLE<|im_sep|>", "<|im_end|>"),
    "falcon3": _headed("<|ROLE|>\n", "\n"),
    "zephyr": _headed("<|ROLE|>\n", "<|endoftext|>\n"),
    "granite": _headed("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n"),
    "gemma": _Format(
        "<start_of_turn>user\nTEXT<end_of_turn>\n",
        reply="<start_of_turn>model\n",
        system="<start_of_turn>user\nTEXT\n\n",
        after_system="TEXT<end_of_turn>\n",
        assistant="<start_of_turn>model\nTEXT<end_of_turn>\n",
        trims=True,
    ),
    "mistral-v7": _mistral(" "),
    "mistral-v7-tekken": _mistral(""),
    "deepseek3": _Format(
        f"<{_BAR}User{_BAR}>TEXT",
        reply=f"<{_BAR}Assistant{_BAR}>",
        system="TEXT\n\n",
        assistant=f"<{_BAR}Assistant{_BAR}>TEXT<{_BAR}end▁of▁sentence{_BAR}>",
    ),
}


def read_templates(
    header: Header, bos: str | None, variables: dict[str, str]
) -> str | dict[str, str] | None:
    """The file's templates, each changed to define `variables` and to start with `bos`, if any."""
    keys = {key[len(_KEY) + 1 :]: key for key in header.metadata if key.startswith(f"{_KEY}.")}
    stated = {name: header.get(key, str, "") for name, key in (keys | {"default": _KEY}).items()}
    templates = {
        name: _setting(variables) + _starting_with(bos, _as_jinja(template))
        for name, template in stated.items()
        if template.strip()
    }
    return templates if templates.keys() - {"default"} else templates.get("default")


def fit_template(template: str, tokenizer: "Tokenizer", settings: Mapping[str, Any]) -> str:
    """A user's template, changed as a file's own is.

    The model's `settings` have "bos_token_id" and "eos_token_id", for a tokenizer without the role.
    """
    bos = None if tokenizer.added_bos is None else tokenizer.token(tokenizer.added_bos)
    variables = {}
    for role in ("bos_token", "eos_token"):
        index = settings.get(f"{role}_id")
        index = index[0] if isinstance(index, list) else index
        if role not in tokenizer.special_tokens and index is not None and index < len(tokenizer):
            variables[role] = tokenizer.token(index)
    return _setting(variables) + _starting_with(bos, template)


def template_advice() -> str:
    how = option("chat_template", "FILE") if Wording.is_command_line else "tokenizer.chat_template"
    return f"give one with {how}"


def _setting(variables: dict[str, str]) -> str:
    return "".join(f"{{% set {key} = {_literal(text)} %}}\n" for key, text in variables.items())


def _as_jinja(template: str) -> str:
    """Expand a format's name, such as "chatml", into Jinja. A bare name would render as itself."""
    if "{{" in template or "{%" in template:
        return template
    if (name := template.strip()) in FORMATS:
        return FORMATS[name].jinja()
    problem = (
        f"the file's chat template is only the name {name[:80]!r}, which is not one of "
        f"{', '.join(FORMATS)}; {template_advice()}"
    )
    return f"{{{{ raise_exception({_literal(problem)}) }}}}"


def _starting_with(bos: str | None, template: str) -> str:
    """Make the template's output start with `bos`, without running it, since it may never end."""
    if bos is None or re.match(rf"\s*\{{\{{-?\s*bos_token\b|{re.escape(bos)}", template):
        return template
    if "bos_token" not in template and bos not in template:
        # Jinja drops the line break, and the template still starts a line.
        return "{{ bos_token }}{# #}\n" + template
    # Jinja drops a template's last line break, but would keep it inside a block.
    body = re.sub(r"\r?\n\Z", "", template)
    return (
        f"{{% set whole_prompt %}}\n{body}{{%+ endset %}}"
        "{{ '' if whole_prompt.lstrip().startswith(bos_token) else bos_token }}{{ whole_prompt }}"
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
