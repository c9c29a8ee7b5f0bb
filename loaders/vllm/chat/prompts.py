"""Makes a server write prompts as `qpack.LLM` does.

Every message reaches the prompt, only the template writes control tokens, and a text to continue
gets no second BOS and no EOS.
"""

from functools import lru_cache
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers import hf
from vllm.renderers.hf import safe_apply_chat_template, tokenize_prompt

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.models.chat.fitting import prepare_chat
from qpack.loaders.models.chat.messages import read_tools
from qpack.loaders.models.chat.template import ChatTemplate
from qpack.loaders.models.tokenizer.escaping import MARK, Escaper, unescape
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer

# These shape the end of the prompt, which no probe looks at.
_ENDING_OPTIONS = ("add_generation_prompt", "continue_final_message")
# What vLLM gives for each token of a prompt.
_TOKEN_LISTS = ("prompt_token_ids", "prompt_token_offsets", "prompt_special_tokens_mask")


def keep_prompts_intact() -> None:
    hf.safe_apply_chat_template = _apply_chat_template
    hf.tokenize_prompt = _tokenize_prompt


@lru_cache(maxsize=8)
def _wrapped(tokenizer: Any) -> WrappedTokenizer:
    return WrappedTokenizer(tokenizer)


def _apply_chat_template(
    model_config: Any,
    tokenizer: Any,
    conversation: list[dict[str, Any]],
    *,
    tools: list[dict[str, Any]] | None = None,
    chat_template: str | None = None,
    tokenize: bool = True,
    **variables: Any,
) -> str | list[int]:
    """It gives ids if a message spells a control token, since a text could not say which it is."""
    wrapped = _wrapped(tokenizer)
    variables = Escaper.of(wrapped.reserved_spellings).escape(variables)
    source = hf.resolve_chat_template(tokenizer, chat_template, tools, model_config=model_config)
    try:
        if source is not None and conversation:
            read = hf.resolve_chat_template_kwargs(tokenizer, source, variables)
            probed = {name: value for name, value in read.items() if name not in _ENDING_OPTIONS}
            template = ChatTemplate.cached(source, wrapped.special_tokens | probed)
            # vLLM itself writes this token into a message, in place of embeddings.
            allowed = {hf.PROMPT_EMBEDS_PLACEHOLDER_TOKEN}
            conversation, tools = prepare_chat(
                wrapped, template, conversation, read_tools(tools), allowed
            )
            variables = template.variables_for(tools) | variables
        text = safe_apply_chat_template(
            model_config, tokenizer, conversation, chat_template=source, tokenize=False, **variables
        )
        return wrapped.encode_escaped(text) if tokenize or MARK in text else str(text)
    except (QpackError, VLLMValidationError) as error:
        raise VLLMValidationError(unescape(str(error))) from None


def _tokenize_prompt(tokenizer: Any, prompt: Any, params: Any, **options: Any) -> Any:
    tokenized = tokenize_prompt(tokenizer, prompt, params, **options)
    if params.add_special_tokens and not params.pad_prompt_tokens:
        kept = _wrapped(tokenizer).to_continue(tokenized["prompt_token_ids"])
        for name in _TOKEN_LISTS:
            if tokenized.get(name) is not None:
                tokenized[name] = tokenized[name][kept]
    return tokenized
