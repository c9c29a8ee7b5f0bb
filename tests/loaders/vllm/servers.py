"""Starts and stops servers on the loopback interface."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

KEY = "a-key-for-tests"
_PRELOADED = f"{__package__}.preloaded"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path, headers=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers or {})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=5) as answer:
        return answer.read().decode()


def metric(port, name):
    metrics = get(port, "/metrics", {"Authorization": f"Bearer {KEY}"})
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", metrics, re.M)))


@contextmanager
def running(program, *args, log, env=None):
    """`program serve`, as a user starts it."""
    command = [Path(sys.executable).with_name(program), "serve", *map(str, args)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=log.parent, env=env, stdout=output, stderr=output, start_new_session=True
        )
    process.log = log
    with _stopping(process):
        yield process


@contextmanager
def forked(*args, log, port=None, env=()):
    """`qpack serve` in a fork of a process that has imported vLLM, which saves most of a minute."""
    context, port = multiprocessing.get_context("forkserver"), port or free_port()
    context.set_forkserver_preload([_PRELOADED])
    words = [*map(str, args), "--port", str(port)]
    log.write_text("")
    child = context.Process(target=_serve, args=(words, log, os.environ | dict(env)))
    child.start()
    with _stopping(process := _Forked(child, log, port)):
        yield process


def _serve(*args):
    import_module(_PRELOADED).serve(*args)


class _Forked:
    """The part of Popen that the tests use."""

    def __init__(self, child, log, port):
        self._child, self.pid, self.log, self.port = child, child.pid, log, port

    def poll(self):
        return self._child.exitcode

    def wait(self, seconds=None):
        self._child.join(seconds)
        return self.poll()


@contextmanager
def _stopping(process):
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(is_done, *processes):
    deadline = time.monotonic() + 600
    while not is_done():
        for process in processes:
            assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.1)


def client_of(port, *processes):
    def is_healthy():
        with suppress(OSError):
            return get(port, "/health") == ""

    wait_until(is_healthy, *processes)
    address = f"http://127.0.0.1:{port}/v1"
    return import_module("openai").OpenAI(base_url=address, api_key=KEY, max_retries=0, timeout=120)
