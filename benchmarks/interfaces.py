"""Time each way of running a model on the CPU, in turns with its peer.

    python -m benchmarks.interfaces MODEL.gguf ... --llama FOLDER --text FILE [--only NAME ...]

`generate`, `chat`, `eval` and `LLM` are whole processes, beside llama-completion or
llama-perplexity from FOLDER. Those must be built for this CPU, which conda-forge's are not.
`Weight.matmul` is beside NumPy on the dequantized matrices, and `model.generate` beside the model
that transformers loads from the GGUF. qpack has its defaults, but no drafts. The text's start is
the prompt, and all of it is scored. Ratios are medians of the rounds.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import qpack
from qpack.bench.files import seconds_of
from qpack.hf import from_pretrained
from qpack.loaders.cpu.threads import thread_count
from qpack.system.processor import cpu_name
from .process_cost import QPACK
from .transformers_load import load_with_transformers

_PROMPT_CHARACTERS = 2000
_REPLY_TOKENS = 64
# Its answer is longer than that.
_QUESTION = "Explain in detail how a suspension bridge works."
_BATCHES = (1, 8, 512)
_MATRICES = 12
# A side's threads spin for a while after its work, which would slow the other side.
_PAUSE_SECONDS = 0.3
_LLM_PROGRAM = f"""
import sys, qpack
with qpack.LLM(sys.argv[1], "cpu", draft="none") as llm:
    llm.generate(sys.argv[2], {_REPLY_TOKENS}, do_sample=False)
"""


class Comparison(NamedTuple):
    name: str
    own: Callable[[], object]
    peer: Callable[[], object]


def _process(*command: object, typed: str = "") -> Callable[[], object]:
    words = list(map(str, command))
    return partial(subprocess.run, words, input=typed.encode(), capture_output=True, check=True)


@dataclass(frozen=True)
class Interfaces:
    gguf: Path
    artifact: Path
    llama: Path
    text: Path

    @property
    def prompt(self) -> str:
        return self.text.read_text(encoding="utf-8")[:_PROMPT_CHARACTERS]

    def _llama(self, program: str, *options: object) -> Callable[[], object]:
        common = ("-m", self.gguf, "-t", thread_count(), "-ngl", 0, "--no-warmup")
        return _process(self.llama / program, *common, *options)

    def processes(self) -> Iterator[Comparison]:
        model = (self.artifact, "--device", "cpu")
        reply = (*model, "--draft", "none", "-n", _REPLY_TOKENS)
        completion = partial(self._llama, "llama-completion", "-c", 1024, "-n", _REPLY_TOKENS)
        continuation = completion("-p", self.prompt, "--temp", 0, "-no-cnv")
        yield Comparison(
            "generate", _process(*QPACK, "generate", *reply, "-p", self.prompt), continuation
        )
        yield Comparison(
            "LLM",
            _process(sys.executable, "-c", _LLM_PROGRAM, self.artifact, self.prompt),
            continuation,
        )
        yield Comparison(
            "chat",
            _process(*QPACK, "chat", *reply, "--seed", 0, typed=_QUESTION),
            completion("-p", _QUESTION, "--seed", 0, "--jinja", "--single-turn"),
        )
        yield Comparison(
            "eval",
            _process(*QPACK, "eval", *model, "--text", self.text),
            self._llama("llama-perplexity", "-f", self.text, "-c", 512),
        )

    def matmuls(self) -> Iterator[Comparison]:
        with qpack.load(self.artifact, "cpu") as model:
            matrices = [name for name in model if "blk." in name and len(model[name].shape) == 2]
            weights = [model[name] for name in matrices[:_MATRICES]]
            dense = [weight.dequantize() for weight in weights]
            for batch in _BATCHES:
                inputs = [np.random.default_rng(0).random((batch, w.shape[1]), "f") for w in dense]

                def own(inputs: list[Any] = inputs) -> object:
                    return [weight.matmul(x) for weight, x in zip(weights, inputs, strict=True)]

                def peer(inputs: list[Any] = inputs) -> object:
                    return [x @ matrix.T for matrix, x in zip(dense, inputs, strict=True)]

                yield Comparison(f"Weight.matmul, batch {batch}", own, peer)

    def transformers(self) -> Iterator[Comparison]:
        own, tokenizer = from_pretrained(self.artifact, "cpu")
        peer, _ = load_with_transformers(self.gguf, "cpu")
        ids = torch.tensor([tokenizer.encode(self.prompt)])
        lengths = {"min_new_tokens": _REPLY_TOKENS, "max_new_tokens": _REPLY_TOKENS}
        replies = (
            partial(model.generate, ids, do_sample=False, **lengths) for model in (own, peer)
        )
        yield Comparison("model.generate", *replies)


_GROUPS = {
    "processes": Interfaces.processes,
    "matmuls": Interfaces.matmuls,
    "transformers": Interfaces.transformers,
}


def _seconds(work: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)
    return seconds_of(work)


def report(comparison: Comparison, rounds: int) -> None:
    # This compiles qpack's kernels, and brings each side's files into memory.
    comparison.own()
    comparison.peer()
    pairs = [(_seconds(comparison.own), _seconds(comparison.peer)) for _ in range(rounds)]
    seconds = statistics.median(own for own, _ in pairs)
    ratios = sorted(peer / own for own, peer in pairs)
    print(
        f"  {comparison.name:<26}{seconds:9.4f} s  {statistics.median(ratios):.2f} x the peer's "
        f"speed ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggufs", type=Path, nargs="+")
    parser.add_argument("--llama", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--text", type=Path, required=True, help="of at least 1,024 tokens")
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=list(_GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{cpu_name()}, {thread_count()} threads")
    for gguf in args.ggufs:
        print(gguf.stem)
        with tempfile.TemporaryDirectory() as folder:
            interfaces = Interfaces(gguf, Path(folder, "model.qpack"), args.llama, args.text)
            qpack.convert(gguf, interfaces.artifact)
            for group in args.only:
                for comparison in _GROUPS[group](interfaces):
                    report(comparison, args.rounds)


if __name__ == "__main__":
    main()
