"""How far int8 activations move a model's predictions from the exact ones, on the CPU.

    python -m benchmarks.int8_divergence MODEL TEXT_FILE [--tokens 512]

The text goes through `qpack.LLM`, so its float16 KV cache counts too.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import qpack
from qpack.loaders.decoding.sampling.sampler import log_softmax


def log_probabilities(path: str, text: str, tokens: int, activations: str) -> NDArray[np.float32]:
    with qpack.LLM(path, "cpu", tokens, activations=activations) as llm:
        return log_softmax(llm.logits(llm.tokenize(text)[: llm.context]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8")
    exact, rounded = (
        log_probabilities(args.model, text, args.tokens, a) for a in ("exact", "int8")
    )
    divergences = (np.exp(exact) * (exact - rounded)).sum(-1, dtype=np.float64)
    error = divergences.std(ddof=1) / len(divergences) ** 0.5
    same = (exact.argmax(-1) == rounded.argmax(-1)).mean()
    print(f"{len(exact)} tokens: KL divergence {divergences.mean():.5f} ± {error:.5f}")
    print(f"the same top token at {same:.1%}")


if __name__ == "__main__":
    main()
