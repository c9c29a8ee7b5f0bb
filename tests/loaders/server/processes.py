"""Runs the built-in server: as a user would, or in a thread, where its steps can be watched."""

import re
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import qpack
from qpack.loaders.decoding.generation_settings import Defaults
from qpack.loaders.models.generation_keys import SamplingOptions
from qpack.loaders.server.listening import listen
from qpack.loaders.server.served_model import ServedModel
from qpack.loaders.server.server import Server
from tests.loaders.vllm.servers import wait_until
from tests.support.commands import start


@contextmanager
def serving(path, parallel=8, device="cpu", **options):
    with (
        qpack.LLM(path, device, parallel=parallel, **options) as llm,
        listen("127.0.0.1", 0) as listener,
    ):
        model = ServedModel(llm, ["model.gguf"], Defaults(SamplingOptions(do_sample=True)))
        server = Server(model, parallel, [], "127.0.0.1")
        thread = threading.Thread(target=server.run, args=([listener],))
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield SimpleNamespace(port=port, llm=llm, server=server)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def started(path, *options, log, prelude="", env=None):
    options = ("--engine", "builtin", "--device", "cpu", "--port", 0, *options)
    with log.open("w") as output:
        process = start(
            "serve", path, *options, prelude=prelude, env=env, stdout=output, stderr=output
        )
    process.log = log
    try:
        wait_until(lambda: "/v1\n" in log.read_text(), process)
        process.port = int(re.search(r"http://127.0.0.1:(\d+)/v1", log.read_text())[1])
        yield process
    finally:
        process.kill()
        process.wait()


def eventually(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.002)
