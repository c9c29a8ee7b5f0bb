"""`qpack chat`."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import click

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.decoding.conversation import Conversation
from qpack.loaders.decoding.llm import LLM
from qpack.loaders.decoding.sampling.sampler import RULES
from qpack.loaders.decoding.text_generator import context_for
from qpack.loaders.models.tokenizer.rendering import TemplateError, prepare_to_render
from .failures import EXIT_ERROR
from .loading import Loader
from .options import PATH
from .output.display import counted, say_piece, tell
from .output.replies import say_reply, showing_prefill
from .text_input import read_lines
from .text_options import take_sampling, text_options

_HELP = """\
/clear        forget the conversation, but not the system message
/system TEXT  set the system message, or with no text, remove it
/bye          end the chat, as Ctrl-D does
/help         show this
Ctrl-C ends a reply, and Alt-Enter starts a new line. A pasted text is one message."""


@click.command()
@click.argument("file", type=PATH, metavar="MODEL")
@click.option("-p", "--prompt", help="The first user message.")
@text_options(default_tokens=None)
def chat(
    file: str,
    prompt: str | None,
    system: str | None,
    count: int | None,
    stops: Sequence[str],
    context: int | None,
    think: bool | None,
    chat_template: str | None,
    **options: Any,
) -> None:
    """Chat with a model. On a terminal, /help lists the commands; in a pipe, a line is a message.

    MODEL is a GGUF or a .qpack artifact: a file, or a name on the Hugging Face Hub. Sampling
    follows the file's general.sampling.* keys, and is greedy if it has none. Ctrl-C stops a reply,
    and Ctrl-D ends the chat.
    """
    prepare_to_render()
    sampling = take_sampling(options)
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    loader = Loader(options, keep_cache=True)
    model = loader.open(file, chat_template, is_chat=True)
    most = context_for(model.config.context, context)
    with loader.loaded(model, most, "lower --context", may_shorten=context is None) as llm:
        if llm.context < most:
            tell(f"context {llm.context:,} tokens, all that fits; --context sets another")
        conversation = Conversation(llm.tokenizer, llm.context, count or sys.maxsize, think)
        conversation.system = system
        loader.tell_device(llm)
        _tell_sampling(llm._settings().sampling, sampling)
        lines = _typed(conversation) if is_terminal else read_lines(model, llm.context)
        asked = {"max_new_tokens": count, "stop": stops, "think": think, **sampling}
        has_failed = False
        for line in chain([prompt or ""], lines):
            if isinstance(line, UsageError):
                tell(f"error: {line}")
                has_failed = True
            elif line.strip():
                has_failed = not _answer(line, conversation, llm, asked, is_terminal)
    # As with a shell, a script's status is that of its last line.
    if has_failed and not is_terminal:
        sys.exit(EXIT_ERROR)


def _answer(
    text: str, conversation: Conversation, llm: LLM, asked: dict[str, Any], tells_speed: bool
) -> bool:
    """Print the reply to one message, or return False after saying why the message is skipped."""
    reply = None
    try:
        with showing_prefill() as progress:
            try:
                prompt, dropped = conversation.prompt_for(text)
                if dropped:
                    _tell_dropped(dropped, conversation)
                reply = llm.stream(prompt, progress=progress, **asked)
            except (UsageError, TemplateError) as error:
                tell(f"error: {error}")
                return False
            say_reply(reply.pieces())
        stopped_by: str = reply.stopped_by
    except KeyboardInterrupt:
        say_piece("\n")
        stopped_by = "Ctrl-C"
    if stopped_by not in ("end of text", "stop text"):
        tell(f"(cut short: {stopped_by})")
    if reply is not None:
        conversation.turns.append((text, reply.message))
        if tells_speed and reply.tokens:
            speed = reply.tokens_per_second or 1 / reply.seconds[0]
            tell(
                f"({counted(len(reply.tokens), 'token')}, {speed:.1f} tokens/s; "
                f"{len(prompt.ids) + len(reply.tokens):,} of {llm.context:,} in the context)"
            )
    return True


def _tell_dropped(turns: int, conversation: Conversation) -> None:
    kept = "" if conversation.system is None else ", and kept the system message"
    tell(f"(the context is full: dropped the oldest {counted(turns, 'turn')}{kept})")


def _tell_sampling(defaults: Mapping[str, Any], given: dict[str, Any]) -> None:
    """Say which settings come from the file."""
    is_greedy = given["temperature"] == 0
    names = ["repetition_penalty"] if is_greedy else [*RULES, "repetition_penalty"]
    if stated := [
        f"{name.replace('_', '-')} {value:g}"
        for name in names
        if given[name] is None and (value := defaults.get(name)) is not None
    ]:
        tell(f"sampling  {', '.join(stated)}, from the file's general.sampling.*")


def _typed(conversation: Conversation) -> Iterator[str]:
    """The messages that are typed at a terminal. Commands among them are carried out."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys, screen = KeyBindings(), create_output(sys.stdout)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # Only menus need the cursor's row, and a terminal that never reports it would delay each line.
    screen.enable_cpr = False  # type: ignore[attr-defined]
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=screen)
    tell("/help lists the commands. Ctrl-C ends a reply, and Ctrl-D the chat")
    while True:
        try:
            line = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        match line.split(maxsplit=1):
            case ["/bye"]:
                return
            case ["/help"]:
                say_piece(f"{_HELP}\n")
            case ["/clear"]:
                conversation.turns.clear()
                tell("(cleared the conversation)")
            case ["/system", *text]:
                conversation.system = text[0] if text else None
                tell(f"({'set' if text else 'removed'} the system message)")
            # Anything longer is a message, such as a path or Qwen's "/no_think Hello".
            case [word] if re.fullmatch(r"/[a-z?]+", word):
                tell(f"(there is no command {word}; /help lists them)")
            case _:
                yield line
