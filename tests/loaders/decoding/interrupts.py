"""Ctrl-C at each place in qpack's code in turn."""

import sys
from contextlib import contextmanager, suppress


def interrupt_everywhere(prefix):
    """Yields context managers, until one's block has found no new place to be interrupted at.

    The places are the calls into the modules whose names start with `prefix`, and the returns from
    the C functions that those call.
    """
    tried = set()

    def interrupt(frame, event, _):
        place = (frame.f_globals.get("__name__", ""), frame.f_lineno, event)
        # Python prints and ignores an exception in a generator that it is closing.
        is_closing = event == "call" and frame.f_code.co_name == "<genexpr>"
        is_new = place[0].startswith(prefix) and place not in tried and not is_closing
        if event in ("call", "c_return") and is_new:
            tried.add(place)
            raise KeyboardInterrupt

    @contextmanager
    def interrupting():
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                yield
            finally:
                sys.setprofile(None)

    count = None
    while count != len(tried):
        count = len(tried)
        yield interrupting()
    assert tried
