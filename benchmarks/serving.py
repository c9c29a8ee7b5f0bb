"""The built-in server on the CPU, in turns with `LLM` and with llama-server.

    python -m benchmarks.serving LLAMA_SERVER MODEL.gguf [--rounds N] [--only start|one|eight]

qpack serves the GGUF's artifact. Prompts are 256 random tokens, which no cache has, and replies are
128 greedy ones, streamed, without speculation. A rate is the replies' tokens over the whole time,
prefill included. Files are in the page cache and kernels are compiled.
"""

import argparse
import http.client
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import qpack
from qpack.loaders.cpu.threads import thread_count
from qpack.system.processor import cpu_name

_PROMPT_TOKENS = 256
_REPLY_TOKENS = 128
_CLIENTS = 8
# Every real vocabulary has these, and they are not control tokens.
_ORDINARY_TOKENS = range(1000, 30000)
_POLL_SECONDS = 0.005
_GOALS = ("start", "one", "eight")

Command = Sequence[object]


def post(port: int, path: str, body: dict[str, object]) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


def has_answered(port: int) -> bool:
    """llama-server gives 503 while it loads."""
    question = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    with suppress(ConnectionError):
        status, body = post(port, "/v1/chat/completions", question)
        if status not in (200, 503):
            sys.exit(f"the server answered {status}: {body.decode()}")
        return status == 200
    return False


@contextmanager
def serving(command: Command) -> Iterator[int]:
    """Gives the port once the server has answered a first request."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not has_answered(port):
                if server.poll() is not None:
                    sys.exit(f"{' '.join(words)} failed with status {server.returncode}")
                time.sleep(_POLL_SECONDS)
            yield port
        finally:
            server.terminate()


def seconds_to_answer(command: Command) -> float:
    started = time.perf_counter()
    with serving(command):
        return time.perf_counter() - started


def new_prompt() -> list[int]:
    return random.choices(_ORDINARY_TOKENS, k=_PROMPT_TOKENS)


def complete(port: int, prompt: list[int]) -> int:
    """Returns the number of generated tokens."""
    request = {
        "prompt": prompt,
        "max_tokens": _REPLY_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    _, body = post(port, "/v1/completions", request)
    *_, last_event, _done, _ = body.split(b"\n\n")
    return int(json.loads(last_event.removeprefix(b"data: "))["usage"]["completion_tokens"])


def server_rate(command: Command, clients: int) -> float:
    prompts = [new_prompt() for _ in range(clients)]
    with serving(command) as port, ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        tokens = sum(pool.map(partial(complete, port), prompts))
        return tokens / (time.perf_counter() - started)


def llm_rate(artifact: Path) -> float:
    with qpack.LLM(artifact, "cpu", draft="none") as llm:
        llm.generate("Hello", 1)
        endless = dict.fromkeys(llm._settings().stop_tokens, -math.inf)
        started = time.perf_counter()
        reply = llm.generate(new_prompt(), _REPLY_TOKENS, temperature=0, logit_bias=endless)
        return len(reply.tokens) / (time.perf_counter() - started)


def compare(title: str, ours: Callable[[], float], theirs: Callable[[], float], runs: int) -> None:
    pairs = [(ours(), theirs()) for _ in range(runs)]
    medians = " against ".join(
        f"{statistics.median(side):.2f}" for side in zip(*pairs, strict=True)
    )
    ratios = [our / their for our, their in pairs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {medians}, {statistics.median(ratios):.2f} x ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=_GOALS, nargs="+", default=_GOALS)
    args = parser.parse_args()
    print(f"{cpu_name()}, {thread_count()} threads")
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    context = 2 * _PROMPT_TOKENS
    peer = [args.llama_server, "-m", args.gguf, "-ngl", 0, "-t", thread_count()]
    peer += ["--parallel", _CLIENTS, "--ctx-size", _CLIENTS * context]
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder, "model.qpack")
        qpack.convert(args.gguf, artifact)
        ours = [sys.executable, "-m", "qpack", "serve", artifact, "--engine", "builtin"]
        ours += ["--device", "cpu", "--draft", "none", "--parallel", _CLIENTS, "--context", context]
        # A first start compiles the kernels, and reads the files.
        seconds_to_answer(ours)
        seconds_to_answer(peer)
        if "start" in args.only:
            title = "seconds to the first answer, beside llama-server"
            sides = partial(seconds_to_answer, ours), partial(seconds_to_answer, peer)
            compare(title, *sides, runs=3 * args.rounds)
        if "one" in args.only:
            title = "tokens a second for one client, beside LLM"
            sides = partial(server_rate, ours, 1), partial(llm_rate, artifact)
            compare(title, *sides, runs=2 * args.rounds)
        if "eight" in args.only:
            title = f"tokens a second for {_CLIENTS} clients, beside llama-server"
            sides = partial(server_rate, ours, _CLIENTS), partial(server_rate, peer, _CLIENTS)
            compare(title, *sides, runs=args.rounds)


if __name__ == "__main__":
    main()
