"""The options of `qpack chat`, and its loop over lines."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from qpack.cli.failures import EXIT_ERROR
from qpack.cli.loading import Loader
from qpack.cli.options import PATH
from qpack.cli.output.display import counted, tell
from qpack.cli.output.replies import describe_drafts
from qpack.cli.text_input import read_lines
from qpack.cli.text_options import take_sampling, text_options
from qpack.format_spec.base.errors import UsageError
from qpack.loaders.decoding.generation_settings import defaults_of
from qpack.loaders.models.generation_keys import (
    LLAMA_CPP_DEFAULTS,
    SamplingOptions,
    sampling_in_file,
    sampling_in_modelfile,
)
from qpack.loaders.models.tokenizer.rendering import TemplateError, prepare_to_render
from qpack.loaders.sources import Modelfile
from qpack.system import console
from .history import HistoryFile
from .session import Session
from .slash_commands import Exit, Message, carry_out
from .terminal import typed_lines


@click.command()
@click.argument("file", type=PATH, metavar="MODEL")
@click.option("-p", "--prompt", help="The first user message.")
@click.option(
    "--history",
    "history_path",
    type=PATH,
    metavar="FILE",
    help="Resume the conversation in this JSON file, if there is one, and save it after each turn.",
)
@text_options(default_tokens=None)
def chat(
    file: str,
    prompt: str | None,
    history_path: str | None,
    system: str | None,
    count: int | None,
    stops: Sequence[str],
    context: int | None,
    think: bool | None,
    chat_template: str | None,
    **options: Any,
) -> None:
    """Chat with a model. /help lists the commands. In a pipe, each line is a message or a command.

    MODEL is a GGUF or a .qpack artifact: a file, or a name in Ollama's store or on the Hugging Face
    Hub. Sampling is llama.cpp's: top-k 40, top-p 0.95, min-p 0.05 and then temperature 0.8, unless
    the file's general.sampling.* keys or Ollama's Modelfile say otherwise. Ctrl-C stops a reply,
    and Ctrl-D ends the chat.
    """
    prepare_to_render()
    history = None if history_path is None else HistoryFile(history_path)
    sampling = take_sampling(options)
    is_terminal = console.is_terminal(sys.stdin) and console.is_terminal(sys.stdout)
    loader = Loader(options, keep_cache=True)
    model = loader.open(file, chat_template, is_chat=True)
    in_file = sampling_in_file(model.header)
    defaults = defaults_of(model.modelfile, in_file.over(LLAMA_CPP_DEFAULTS))
    most = model.choose_context(context)
    with loader.loaded(model, most, "lower --context", may_shorten=context is None) as llm:
        if llm.context < most:
            tell(f"context {llm.context:,} tokens, all that fits; --context sets another")
        loader.tell_device(llm)
        _tell_sampling(in_file, model.modelfile, sampling)
        asked = {"max_new_tokens": count, "stop": stops or None, "think": think, **sampling}
        session = Session(llm, defaults, asked, history, tells_speed=is_terminal)
        if history and history.messages:
            tell(f"(resumed {counted(len(history.messages), 'message')} from {history.path})")
        if system is not None:
            session.conversation.set_system(system)
        lines = typed_lines() if is_terminal else read_lines(model, llm.context)
        has_failed = _converse(session, prompt or "", lines)
    if session.usage.drafted_tokens and not is_terminal:
        tell(f"draft   {describe_drafts(session.usage)}")
    # As with a shell, a script's status is that of its last line.
    if has_failed and not is_terminal:
        sys.exit(EXIT_ERROR)


def _converse(session: Session, first: str, lines: Iterable[str | UsageError]) -> bool:
    """Returns whether the last line failed."""
    has_failed = _fails(session, Message(first)) if first.strip() else None
    try:
        for line in lines:
            if isinstance(line, UsageError) or line.strip():
                has_failed = _fails(session, line)
    except Exit:
        return bool(has_failed)
    if has_failed is None and not console.is_terminal(sys.stdin):
        raise UsageError("standard input is empty; pipe a message into it, or give one with -p")
    return bool(has_failed)


def _fails(session: Session, line: Message | str | UsageError) -> bool:
    """A line that fails is skipped with an error, and the chat goes on."""
    try:
        if isinstance(line, UsageError):
            raise line
        carry_out(session, line)
    except (UsageError, TemplateError) as error:
        tell(f"error: {error}")
        return True
    return False


def _tell_sampling(in_file: SamplingOptions, modelfile: Modelfile, given: dict[str, Any]) -> None:
    """Say which settings come from the model."""
    names = ["repetition_penalty", "presence_penalty", "frequency_penalty"]
    if given["temperature"] != 0:
        names = ["temperature", "top_k", "top_p", "min_p", *names]
    names = [name for name in names if given[name] is None]
    sources = {
        modelfile.name: sampling_in_modelfile(modelfile.parameters, modelfile.name).stated(),
        "the file's general.sampling.*": in_file.stated(),
    }
    for source, stated in sources.items():
        shown = [f"{name.replace('_', '-')} {stated[name]:g}" for name in names if name in stated]
        if shown:
            tell(f"sampling  {', '.join(shown)}, from {source}")
        names = [name for name in names if name not in stated]
