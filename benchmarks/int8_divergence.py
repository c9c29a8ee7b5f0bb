"""How far int8 on the CPU, and llama.cpp, move a model's predictions from the exact ones.

    python -m benchmarks.int8_divergence LLAMA_PERPLEXITY TEXT_FILE MODEL.gguf ... [--chunks 2]

llama-perplexity cuts the text into chunks of 512 tokens, and saves its predictions for the second
half of each. The same tokens go through `qpack.LLM`, so its float16 KV cache counts too.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import qpack
from qpack.loaders.decoding.sampling.sampler import log_softmax
from qpack.loaders.operators.base import Floats

_CONTEXT = 512
_SCORED = slice(_CONTEXT // 2, _CONTEXT - 1)


def ask_llama_cpp(
    program: Path, model: Path, text: Path, chunks: int
) -> tuple[NDArray[np.int32], Floats]:
    """Each chunk's tokens, and the log-probabilities at the scored positions of them all.

    It saves 16 bits for each, and raises any that is over 16 below its position's largest, which
    can only flatter it.
    """
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        command = [program, "-m", model, "-f", text, "-c", _CONTEXT, "--chunks", chunks]
        command += ["-ngl", 0, "--kl-divergence-base", saved]
        subprocess.run(list(map(str, command)), capture_output=True, check=True)
        words = np.fromfile(saved, np.int32, offset=len("_logits_"))
    _, vocabulary, chunks = words[:3]
    tokens, rows = np.split(words[3:], [chunks * _CONTEXT])
    # A row has a step and its least value, as floats, and then a number of steps for each token.
    rows = rows.reshape(-1, 2 + (vocabulary + 1) // 2)
    step, least = np.split(rows[:, :2].view(np.float32), 2, 1)
    steps = rows[:, 2:].view(np.uint16)[:, :vocabulary]
    return tokens.reshape(chunks, _CONTEXT), least + step * steps


def ask_qpack(model: Path, chunks: NDArray[np.int32], activations: str) -> Floats:
    with qpack.LLM(model, "cpu", _CONTEXT, activations=activations) as llm:
        # llama-perplexity starts each chunk with the BOS, if the model wants one.
        start = llm.tokenize("")
        logits = [llm.logits(start + ids[len(start) :].tolist())[_SCORED] for ids in chunks]
    return log_softmax(np.concatenate(logits))


def summary(exact: Floats, other: Floats) -> str:
    divergences = (np.exp(exact) * (exact - other)).sum(-1, dtype=np.float64)
    error = divergences.std(ddof=1) / len(divergences) ** 0.5
    same = (exact.argmax(-1) == other.argmax(-1)).mean()
    return f"KL divergence {divergences.mean():.5f} ± {error:.5f}, the same top token {same:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_perplexity", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=2)
    args = parser.parse_args()
    for model in args.models:
        chunks, theirs = ask_llama_cpp(args.llama_perplexity, model, args.text, args.chunks)
        exact = ask_qpack(model, chunks, "exact")
        print(f"{model.stem}, {len(exact)} tokens")
        print(f"  int8       {summary(exact, ask_qpack(model, chunks, 'int8'))}")
        print(f"  llama.cpp  {summary(exact, theirs)}", flush=True)


if __name__ == "__main__":
    main()
