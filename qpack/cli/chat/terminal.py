"""Reads a chat's lines at a terminal, with a line editor."""

import sys
from collections.abc import Iterator

from qpack.cli.output.display import tell


def typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    screen = create_output(sys.stdout)
    # Only menus need the cursor's row, and a terminal that never reports it would delay each line.
    screen.enable_cpr = False  # type: ignore[attr-defined]
    editor: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=screen)
    tell("/help lists the commands. Ctrl-C ends a reply, and Ctrl-D the chat")
    while True:
        try:
            line = editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        yield line
