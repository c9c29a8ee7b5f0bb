"""The process in which llguidance first compiles a schema: the schema in, and any error out.

It is run as a script, with its limit in seconds, and imports nothing of qpack's.
"""

import faulthandler
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits

# Less than any thread has that may compile the schema afterwards.
_STACK_BYTES = 1 << 20


def _error_in(schema: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
    except ValueError as error:
        return str(error)
    return LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))


def main() -> None:
    schema = sys.stdin.read()
    threading.stack_size(_STACK_BYTES)
    # The watchdog needs no GIL, so it ends the process even inside llguidance.
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    with ThreadPoolExecutor(1) as thread:
        sys.stdout.buffer.write(thread.submit(_error_in, schema).result().encode())


if __name__ == "__main__":
    main()
