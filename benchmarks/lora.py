"""Decode and prefill tokens a second with a LoRA on all linear layers, in turns with none.

    python -m benchmarks.lora MODEL [--rank 16] [--device cpu] [--rounds N]

The adapter is random. Rates, and the ratios within each round, are medians of the rounds.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from qpack.bench import engine_rates
from qpack.loaders.core.plan import ACTIVATIONS
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import Runner
from testing.adapters import random_factors, write_adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--activations", choices=ACTIVATIONS, default="int8")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    file = ModelFile(args.model)
    sizes = (file.config.vocabulary, args.prompt_tokens, args.tokens)
    context = args.prompt_tokens + args.tokens + 1
    with tempfile.TemporaryDirectory() as folder, ExitStack() as opened:
        factors = random_factors(args.model, args.rank, lambda name: name.startswith("blk."), 0.01)
        adapter = write_adapter(Path(folder, "lora.gguf"), args.model, factors)
        runners = []
        for lora in (None, adapter):
            runner = Runner(file, args.device, context, lora=lora, activations=args.activations)
            runners.append(opened.enter_context(closing(runner)))
        rounds = [
            [engine_rates.measure(runner, *sizes, most_runs=1) for runner in runners]
            for _ in range(args.rounds)
        ]
    for index, phase in enumerate(("prefill", "decode")):
        plain = [rates[index] for rates, _ in rounds]
        adapted = [rates[index] for _, rates in rounds]
        ratios = [own / other for own, other in zip(adapted, plain, strict=True)]
        print(
            f"{phase:<8}{statistics.median(plain):8.1f} without,"
            f"{statistics.median(adapted):8.1f} with: {statistics.median(ratios):.2f} x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
