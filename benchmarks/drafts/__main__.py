"""What speculative decoding gains on the CPU, by the kind of task, beside llama-server.

    python -m benchmarks.drafts MODEL.gguf [--draft SMALL.gguf] [--llama-server PROGRAM]
        [--sides SIDE ...] [--tasks TASK ...] [--tokens N]

qpack's sides take turns every few tokens, since a machine's speed drifts within a reply, and
llama-server's on each prompt. They decode greedily, but for the task with nothing to look up, which
samples so hot that nothing repeats. A figure is a task's tokens a second without prefill, then its
ratio to the first side's, and then the share of drafted tokens that was accepted. qpack runs the
GGUF's artifact. Each side is loaded once, and first answers one prompt that is not timed.
"""

import argparse
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TypeAlias, TypedDict

import qpack
from qpack.loaders.cpu.threads import thread_count
from qpack.system.processor import cpu_name
from .tasks import TASKS

_OWN_SIDES = ("none", "auto", "model")
_SIDES = (*_OWN_SIDES, "llama.cpp", "llama.cpp+model")
_CONTEXT = 2048
_WARM_UP_PROMPT = "Hello"
_WARM_UP_TOKENS = 8
_TURN_TOKENS = 8
_START_SECONDS = 120
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Sampling(TypedDict, total=False):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int


_GREEDY = Sampling(temperature=0)
_HOT = Sampling(temperature=5, top_k=200, top_p=1, min_p=0, seed=0)


@dataclass
class Run:
    """`tokens` and `seconds` leave out the first token, which is prefill's."""

    tokens: int = 0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    texts: list[str] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def add(self, other: "Run") -> None:
        self.tokens += other.tokens
        self.seconds += other.seconds
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.texts += other.texts


# Answers a prompt with at most so many tokens. Each turn yields None, but the last yields the run.
Side: TypeAlias = Callable[[str, int, Sampling], Iterator[Run | None]]


def ask_qpack(llm: qpack.LLM, prompt: str, tokens: int, sampling: Sampling) -> Iterator[Run | None]:
    reply = llm.stream([{"role": "user", "content": prompt}], tokens, **sampling)
    while not reply.is_finished:
        reply.advance()
        if len(reply.tokens) % _TURN_TOKENS == 0:
            yield None
    yield Run(
        tokens=len(reply.tokens) - 1,
        seconds=sum(reply.seconds[1:]),
        drafted=reply.usage.drafted_tokens,
        accepted=reply.usage.accepted_tokens,
        texts=[reply.text],
    )


def ask_llama_server(url: str, prompt: str, tokens: int, sampling: Sampling) -> Iterator[Run]:
    messages = [{"role": "user", "content": prompt}]
    body = json.dumps({"messages": messages, "max_tokens": tokens, **sampling}).encode()
    headers = {"Content-Type": "application/json"}
    with _HTTP.open(urllib.request.Request(f"{url}/v1/chat/completions", body, headers)) as answer:
        timings = json.load(answer)["timings"]
    yield Run(
        tokens=timings["predicted_n"] - 1,
        seconds=timings["predicted_ms"] / 1000,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )


@contextmanager
def llama_server(program: Path, gguf: Path, draft: Path | None) -> Iterator[Side]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [program, "-m", gguf, "-t", thread_count(), "-c", _CONTEXT]
    command += ["--host", "127.0.0.1", "--port", port]
    if draft is not None:
        command += ["-md", draft, "--spec-type", "draft-simple"]
    url = f"http://127.0.0.1:{port}"
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as server:
        try:
            _wait_until_healthy(server, url)
            yield partial(ask_llama_server, url)
        finally:
            server.terminate()


def _wait_until_healthy(server: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            _HTTP.open(f"{url}/health").close()
        except OSError:
            time.sleep(0.2)
        else:
            return
    raise SystemExit(f"this did not start: {server.args!r}")


def open_sides(args: argparse.Namespace, opened: ExitStack) -> dict[str, Side]:
    folder = Path(opened.enter_context(tempfile.TemporaryDirectory()))
    artifact = folder / "model.qpack"
    if set(args.sides) & set(_OWN_SIDES):
        qpack.convert(args.gguf, artifact)
    sides: dict[str, Side] = {}
    for name in args.sides:
        draft = args.draft if name.endswith("model") else None
        if name in _OWN_SIDES:
            llm = opened.enter_context(qpack.LLM(artifact, "cpu", _CONTEXT, draft or name))
            sides[name] = partial(ask_qpack, llm)
        else:
            sides[name] = opened.enter_context(llama_server(args.llama_server, args.gguf, draft))
        list(sides[name](_WARM_UP_PROMPT, _WARM_UP_TOKENS, _GREEDY))
    return sides


def time_task(sides: dict[str, Side], task: str, tokens: int) -> dict[str, Run]:
    sampling = _HOT if task == "no-lookup" else _GREEDY
    totals = {name: Run() for name in sides}
    order = list(sides)
    for prompt in TASKS[task]:
        for turns in zip_longest(*(sides[name](prompt, tokens, sampling) for name in order)):
            for name, run in zip(order, turns, strict=True):
                if run is not None:
                    totals[name].add(run)
        order.reverse()
    return totals


def describe(run: Run, first: Run) -> str:
    accepted = f"{run.accepted / run.drafted:4.0%}" if run.drafted else ""
    return f"{run.rate:7.1f} {run.rate / first.rate:4.2f} x {accepted:4}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--sides", nargs="+", choices=_SIDES)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()
    possible = [side for side in _SIDES if args.draft or not side.endswith("model")]
    possible = [side for side in possible if args.llama_server or side in _OWN_SIDES]
    args.sides = args.sides or possible
    if impossible := [side for side in args.sides if side not in possible]:
        parser.error(f"the side {impossible[0]} needs --draft or --llama-server")
    return args


def main() -> None:
    args = parse_arguments()
    print(f"{cpu_name()}, {thread_count()} threads, {args.gguf.stem}")
    with ExitStack() as opened:
        sides = open_sides(args, opened)
        print(f"{'':10}" + "".join(f"{name:>19}" for name in sides))
        for task in args.tasks:
            runs = time_task(sides, task, args.tokens)
            first = runs[args.sides[0]]
            line = f"{task:10}" + "".join(describe(run, first) for run in runs.values())
            if len({tuple(run.texts) for name, run in runs.items() if name in _OWN_SIDES}) > 1:
                line += "  qpack's texts differ"
            print(line, flush=True)


if __name__ == "__main__":
    main()
