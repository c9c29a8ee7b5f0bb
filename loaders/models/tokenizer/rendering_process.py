"""The process in which Jinja's sandbox renders chat templates: a line of JSON in, and one out.

It first prints its process id, by which rendering.py limits its memory.

It is run as a script, and imports nothing of qpack's. A template finds here what the authors of
models expect, which is what transformers offers.
"""

import faulthandler
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_LONGEST_ERROR = 1000


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Python and Jinja look up private attributes themselves, so a template may set none."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the private attribute {name!r}")
        super().__setitem__(name, value)


class _DictMaker:
    """The class `dict` itself would let a template change any dict, through its methods."""

    __call__: Callable[..., Any] = staticmethod(dict)
    fromkeys: Callable[..., Any] = staticmethod(dict.fromkeys)


class _Sandbox(ImmutableSandboxedEnvironment):
    """As in llama.cpp, a template may use a list of its own as a queue, which Kimi K2's does."""

    # The ids of the lists that the template was given, which it may not change.
    given_lists: frozenset[int] = frozenset()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is list and attr in ("append", "pop") and id(obj) not in self.given_lists:
            return True
        return super().is_safe_attribute(obj, attr, value)


def _lists_in(value: object) -> Iterator[int]:
    if isinstance(value, list):
        yield id(value)
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _lists_in(item)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter writes for HTML, and sorts keys."""
    # Filters such as `map` give a generator here, and a list in llama.cpp.
    if isinstance(value, Iterator):
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache
def _compiled(template: str) -> Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, LoopControlExtension]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
        namespace=_PublicNamespace,
        dict=_DictMaker(),
    )
    return sandbox.from_string(template)


def main() -> None:
    # A terminal's Ctrl-C is meant for a reply.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The watchdog's thread takes its memory now, before this process is measured.
    faulthandler.dump_traceback_later(60)
    faulthandler.cancel_dump_traceback_later()
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        request: dict[str, Any] = json.loads(line)
        # The watchdog needs no GIL, so it ends the process even inside a call to C.
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        try:
            _Sandbox.given_lists = frozenset(_lists_in(request["variables"]))
            text = _compiled(request["template"]).render(request["variables"])
            if len(text) > request["characters"] + len(line):
                raise ValueError(f"it wrote {len(text):,} characters")
            answer = {"text": text}
        except MemoryError:
            answer = {"out_of_memory": "yes"}
        except Exception as error:
            answer = {"error": (str(error) or repr(error))[:_LONGEST_ERROR]}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
