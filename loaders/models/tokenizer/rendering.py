"""Renders a chat template, which is untrusted code, within limits on its time and memory.

Only a separate process can be held to those: one Jinja filter may run in C for hours. It is not
forked, since this process may have many gigabytes of weights, a GPU and other threads.
"""

import atexit
import json
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qpack.format_spec.base.errors import QpackError, UsageError, os_errors
from qpack.system.memory_limit import MemoryLimit
from qpack.system.processes import at_fork
from qpack.system.scripts import start_script
from .interface import Tokenizer
from .templates import template_advice

# `characters` is how many a template may add to the messages.
_LIMITS = {"seconds": 5, "memory": 256 << 20, "characters": 1 << 22}
# A template may hold this many copies of its messages, beside the memory that it is allowed.
_COPIES = 16


class TemplateError(QpackError):
    """A chat template refused its messages, or passed a limit."""


class TemplateKilledError(TemplateError):
    """Its process ended, as it does when time runs out. So no other messages are tried."""


class _Renderer:
    """One process renders all templates, until one of them has to be killed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._memory: MemoryLimit | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        with self._lock, os_errors("start Python to render the chat template"):
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = start_script(Path(__file__).with_name("rendering_process.py"))
            return self._process

    def stop(self) -> None:
        process = self._process
        self._process = None
        self._memory = None
        if process:
            with suppress(OSError), process:
                process.kill()

    def ask(self, request: bytes) -> dict[str, str]:
        with self._lock:
            process = self.start()
            try:
                answer = self._exchange(process, request)
            except BaseException:
                self.stop()
                raise
            if "killed" in answer or "out_of_memory" in answer:
                self.stop()
            return answer

    def _exchange(self, process: "subprocess.Popen[bytes]", request: bytes) -> dict[str, str]:
        assert process.stdin and process.stdout
        # On Windows, the process that was started may be only a launcher of the real one.
        if self._memory is None and (pid := process.stdout.readline()):
            self._memory = MemoryLimit(int(pid))
        if self._memory:
            start = time.perf_counter()
            with self._memory.allowing(_LIMITS["memory"] + _COPIES * len(request)):
                with suppress(OSError):
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                line = process.stdout.readline()
            if self._memory.has_killed:
                return {"out_of_memory": "yes"}
            if line.endswith(b"\n"):
                return dict(json.loads(line))
            if time.perf_counter() - start >= _LIMITS["seconds"]:
                return {"killed": f"it did not finish within {_LIMITS['seconds']} seconds"}
        return {"killed": f"the process that renders it ended with status {process.wait()}"}


_RENDERER = _Renderer()
atexit.register(_RENDERER.stop)
at_fork(after_in_child=_RENDERER.forget)


def prepare_to_render() -> None:
    """Start the process now, so that it is ready by the time that a model has loaded."""
    _RENDERER.start()


def chat_template_of(tokenizer: Tokenizer, has_tools: bool = False) -> str:
    """A model may have a second template, for chats with tools."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("tool_use" if has_tools and "tool_use" in template else "default")
    if not template:
        raise UsageError(f"the model has no chat template; {template_advice()}")
    return str(template)


def render_template(template: str, variables: Mapping[str, Any]) -> str:
    """Render a chat template, whose `variables` include its "messages"."""
    variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
    try:
        request = json.dumps(_LIMITS | {"template": template, "variables": variables}).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"messages may hold only text, numbers, lists and dicts: {error}"
        ) from None
    answer = _RENDERER.ask(request)
    if "killed" in answer:
        raise TemplateKilledError(f"the chat template failed: {answer['killed']}")
    if "out_of_memory" in answer:
        most = _LIMITS["memory"] >> 20
        raise TemplateError(f"the chat template failed: it needs over {most} MiB of memory")
    if "error" in answer:
        raise TemplateError(f"the chat template failed: {answer['error']}")
    return answer["text"]
