"""What `qpack serve` adds to vLLM's HTTP server: parsers that suit the model, and its own port."""

import socket
from typing import Any

from vllm.entrypoints.common.cli_args import init_parser_plugin
from vllm.entrypoints.launchers import launcher
from vllm.logger import init_logger
from vllm.tokenizers import get_tokenizer

from qpack.loaders.hf.pretrained import read_config
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.rendering import prepare_to_render
from qpack.loaders.models.tokenizer.templates import fit_template
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from qpack.loaders.server.listening import listen
from qpack.system.processes import at_fork
from .access import require_guarded_frontend
from .chat.parsers import Parsers, choose_parsers
from .chat.samples import ChatFormat
from .configuration import publish_tokenizer
from .options import needs_tokenizer

_logger = init_logger("vllm.qpack")


def prepare_server(args: Any, header: Header, chat_template: str | None) -> None:
    """Complete the parsed arguments of `vllm serve`. `chat_template` is the text of a user's."""
    require_guarded_frontend(args)
    launcher.create_server_socket = _listen
    given = args.reasoning_parser
    given = (args.structured_outputs_config.reasoning_parser or None) if given is None else given
    tools = "" if args.enable_auto_tool_choice is False else args.tool_call_parser
    parsers = Parsers(tools, given, args.default_chat_template_kwargs or {})
    if not (args.headless or args.skip_tokenizer_init):
        parsers = _choose(args, header, chat_template, parsers)
        _log(parsers)
    args.tool_call_parser = parsers.tools or args.tool_call_parser
    if tools is None:
        # vLLM would force GLM-4.6's calls into the grammar of GLM-4.7, which shares its parser.
        args.tool_strict_level = args.tool_strict_level or "auto"
    args.enable_auto_tool_choice = bool(parsers.tools)
    args.reasoning_parser = parsers.reasoning or ""
    args.default_chat_template_kwargs = parsers.variables or None
    if parsers.keeps_special:
        args.override_generation_config.setdefault("skip_special_tokens", False)


def _choose(args: Any, header: Header, chat_template: str | None, given: Parsers) -> Parsers:
    if architecture_of(header).uses_harmony:
        # vLLM then ignores the template, and takes no other parsers.
        tools = given.tools
        reasoning = given.reasoning
        return Parsers(
            "openai" if tools is None else tools, reasoning or "openai_gptoss", given.variables
        )
    prepare_to_render()
    config = read_config(header)
    if needs_tokenizer(vars(args)):
        args.tokenizer = publish_tokenizer(header, config)
    tokenizer = get_tokenizer(
        args.tokenizer,
        tokenizer_mode=args.tokenizer_mode,
        trust_remote_code=args.trust_remote_code,
        revision=args.tokenizer_revision,
    )
    if chat_template is not None:
        args.chat_template = fit_template(chat_template, WrappedTokenizer(tokenizer), vars(config))
    init_parser_plugin(args)
    return choose_parsers(ChatFormat(tokenizer, args.chat_template, config.eos_token_id), given)


def _log(parsers: Parsers) -> None:
    if parsers.tools:
        _logger.info("Tool calls are parsed with --tool-call-parser %s", parsers.tools)
    elif parsers.tools is None:
        _logger.warning(
            "None of vLLM's tool call parsers fits the chat template, so requests with tools will "
            "fail. Name one with --tool-call-parser, or give a template with --chat-template."
        )
    if parsers.reasoning:
        _logger.info("Reasoning is parsed with --reasoning-parser %s", parsers.reasoning)
    elif parsers.reasoning is None:
        _logger.info(
            "The chat template shows no reasoning that one of vLLM's parsers fits. If the model "
            "does think, name one with --reasoning-parser."
        )


def _listen(address: tuple[str, int], **_: object) -> socket.socket:
    """vLLM only binds its socket until the model has loaded, which keeps no other server out."""
    listener = listen(*address[:2])
    # A forked rank would keep the port, and vLLM's shutdown fails if it finds one that is exiting.
    at_fork(after_in_child=listener.close)
    return listener
