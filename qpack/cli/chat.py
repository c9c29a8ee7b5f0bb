"""`qpack chat`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import click

from qpack.loaders.core.extras import require_extra
from qpack.loaders.decoding.prompts import encode_chat, require_template
from .generate import LoadedModel, Reply, decode_input, opening
from .options import PATH
from .output.display import say_piece, tell
from .text_options import text_options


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
    **options: Any,
) -> None:
    """Chat with a model: each line of standard input is a message.

    MODEL is a GGUF or a .qpack artifact: a file, or a name on the Hugging Face Hub. Ctrl-C stops a
    reply, and Ctrl-D ends the chat.
    """
    require_extra("hf", "qpack chat")
    with LoadedModel(file, options) as loaded:
        require_template(loaded.tokenizer)
        loaded.tell_device()
        decoder, messages = loaded.decoder(sys.maxsize, remembers=True), opening(system)
        for message in filter(str.strip, chain([prompt or ""], _lines())):
            messages.append({"role": "user", "content": message})
            pieces: list[str] = []
            try:
                ids = encode_chat(loaded.tokenizer, messages)
                reply = Reply(loaded, decoder, ids, count or sys.maxsize, stops)
                for piece in reply:
                    pieces.append(piece)
                    say_piece(piece)
                stop_reason: str = reply.stop_reason
            except KeyboardInterrupt:
                stop_reason = "Ctrl-C"
            say_piece("\n")
            if stop_reason not in ("end of text", "stop text"):
                tell(f"(cut short: {stop_reason})")
            messages.append({"role": "assistant", "content": "".join(pieces)})


def _lines() -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from map(decode_input, sys.stdin.buffer)
        return
    # Importing it gives `input` editing and a history.
    import readline  # noqa: F401

    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    tell("Ctrl-C ends a reply, and Ctrl-D the chat")
    with suppress(EOFError):
        while True:
            yield input("> ")
    say_piece("\n")
