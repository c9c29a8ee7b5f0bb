"""Makes a server render chat templates as `qpack chat` does, in a process that can be killed.

vLLM renders them in a thread, where an endless loop holds up every request and outlives SIGTERM.
"""

from functools import lru_cache
from typing import Any

from transformers.utils import chat_template_utils
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.exceptions import VLLMValidationError
from vllm.renderers import hf
from vllm.renderers.hf import resolve_chat_template

from qpack.loaders.models.tokenizer.rendering import TemplateError, render_template
from .prompts import keep_prompts_intact

_compile = chat_template_utils._compile_jinja_template


def limit_chat_templates() -> None:
    vars(chat_template_utils)["_compile_jinja_template"] = _LimitedTemplate
    hf.resolve_chat_template = _resolve
    AnthropicServingMessages._detect_merge_inline_system = staticmethod(_needs_system_first)
    keep_prompts_intact()


class _LimitedTemplate:
    """Takes the place of a compiled template, which transformers renders and vLLM analyses."""

    def __init__(self, template: str) -> None:
        self._template = template

    def render(self, /, **variables: Any) -> str:
        return render_template(self._template, variables)

    def __getattr__(self, name: str) -> Any:
        return getattr(_compile(self._template), name)


def _resolve(*args: Any, **options: Any) -> Any:
    """vLLM also compiles a template, to analyse it, which evaluates any constant expression."""
    template = resolve_chat_template(*args, **options)
    if isinstance(template, str) and (fault := _compiling_fault(template)):
        raise VLLMValidationError(fault)
    return template


@lru_cache
def _compiling_fault(template: str) -> str | None:
    return _fault(f"{{% if messages %}}{template}{{% endif %}}", [])


def _needs_system_first(template: str | None) -> bool:
    """vLLM renders such a chat as it starts, for its routes of Anthropic's API."""
    chat = [{"role": role, "content": "Hello"} for role in ("system", "user") * 2]
    return not template or _fault(template, chat) is not None


def _fault(template: str, chat: list[dict[str, str]]) -> str | None:
    try:
        render_template(template, {"messages": chat})
    except TemplateError as error:
        return str(error)
    return None
