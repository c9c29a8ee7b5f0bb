"""`generate_batch` against a loop of `generate`, on the CPU.

    python -m benchmarks.batch MODEL [--replies N] [--tokens N] [--draft auto|none|MODEL]
        [--rounds N]

Both sides decode greedily, and each has a new `LLM`, so that neither reuses the other's KV cache.
They take turns, and the result is the median of the rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import qpack
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.decoding.reply import Reply
from qpack.system.processor import cpu_name

_SUBJECTS = (
    *("a volcano", "a bicycle's gears", "a beehive", "a vaccine", "the tide", "a refrigerator"),
    *("a sourdough starter", "an auction", "a canal lock", "a compiler", "the monsoon", "a piano"),
    *("a mortgage", "a telescope", "a jury", "a suspension bridge"),
)


def timed(
    args: argparse.Namespace, answer: Callable[[qpack.LLM], list[Reply]]
) -> tuple[float, list[list[int]]]:
    with qpack.LLM(args.model, "cpu", draft=args.draft, parallel=args.replies) as llm:
        # This starts the threads, and touches the weights' pages.
        llm.generate("Hello", 2)
        started = time.perf_counter()
        replies = answer(llm)
        return time.perf_counter() - started, [reply.tokens for reply in replies]


def compare(args: argparse.Namespace, prompts: list[list[dict[str, str]]]) -> float:
    batch_seconds, batch_tokens = timed(
        args, lambda llm: llm.generate_batch(prompts, args.tokens, do_sample=False)
    )
    loop_seconds, loop_tokens = timed(
        args, lambda llm: [llm.generate(prompt, args.tokens, do_sample=False) for prompt in prompts]
    )
    same = sum(found == alone for found, alone in zip(batch_tokens, loop_tokens, strict=True))
    print(f"batch {batch_seconds:.2f} s, loop {loop_seconds:.2f} s, {same} replies the same")
    return batch_seconds / loop_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--replies", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    prompts = [
        [{"role": "user", "content": f"Explain in detail how {subject} works."}]
        for subject in islice(cycle(_SUBJECTS), args.replies)
    ]
    print(f"{cpu_name()}, {thread_count()} threads, {args.model.stem}")
    ratios = [compare(args, prompts) for _ in range(args.rounds)]
    print(f"the batch takes {statistics.median(ratios):.3f} of the loop's time")


if __name__ == "__main__":
    main()
