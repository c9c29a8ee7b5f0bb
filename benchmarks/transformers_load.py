"""Time `qpack.hf.from_pretrained` beside transformers' own GGUF loader, on the same file.

    python benchmarks/transformers_load.py MODEL.gguf [--device cpu]

Exits with 1 unless qpack is ready 10 times sooner, with weights within 10% of the file's size.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import torch
import transformers

from qpack.hf import from_pretrained

FIXTURE = Path(__file__).parent.parent / "fixtures" / "tiny-llama-Q4_K_M.gguf"
PROMPT = "The quick brown fox jumps over the lazy dog."
LEAST_SPEEDUP = 10
MOST_BYTES_OVER_FILE = 1.1
MIB = 1 << 20

Loader = Callable[[Path, str], tuple[Any, Any]]


@dataclass(frozen=True)
class Load:
    ready_seconds: float
    first_logits_seconds: float
    weight_bytes: int
    log_probabilities: torch.Tensor


def load_with_transformers(path: Path, device: str) -> tuple[Any, Any]:
    dtype = torch.float32 if device == "cpu" else torch.float16
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=dtype
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    return model.to(device), tokenizer


def time_load(loader: Loader, path: Path, device: str) -> Load:
    gc.collect()
    started = time.perf_counter()
    model, tokenizer = loader(path, device)
    ready = time.perf_counter() - started
    ids = torch.tensor([tokenizer.encode(PROMPT, add_special_tokens=False)], device=model.device)
    with torch.inference_mode():
        logits = model(ids).logits.cpu()
    first_logits = time.perf_counter() - started
    nbytes = model.get_memory_footprint()
    return Load(ready, first_logits, nbytes, logits.double().log_softmax(-1))


@click.command(help=__doc__)
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--device", default="cpu", show_default=True)
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True)
def main(path: Path, device: str, runs: int) -> None:
    loaders: dict[str, Loader] = {"qpack": from_pretrained, "transformers": load_with_transformers}
    # Both import more on their first load, and neither should pay for the disk alone.
    for loader in loaders.values():
        time_load(loader, FIXTURE, device)
    with path.open("rb") as file:
        while file.read(16 * MIB):
            pass
    loads: dict[str, list[Load]] = {name: [] for name in loaders}
    for _ in range(runs):
        for name, loader in loaders.items():
            loads[name].append(time_load(loader, path, device))

    size = path.stat().st_size
    print(f"{path.name}, {size / MIB:.1f} MiB, on {device}; medians of {runs}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    ready = {name: statistics.median(x.ready_seconds for x in loads[name]) for name in loads}
    for name, results in loads.items():
        first_logits = statistics.median(x.first_logits_seconds for x in results)
        print(
            f"{name:<13} ready {ready[name]:6.2f} s, first logits {first_logits:6.2f} s, "
            f"weights {results[0].weight_bytes / MIB:.1f} MiB"
        )
    ours = loads["qpack"][0]
    theirs = loads["transformers"][0]
    gaps = theirs.log_probabilities - ours.log_probabilities
    divergence = (theirs.log_probabilities.exp() * gaps).sum(-1).mean()
    speedup = ready["transformers"] / ready["qpack"]
    share = ours.weight_bytes / size
    print(f"{speedup:.1f} x sooner, {share:.3f} x the file, mean KL divergence {divergence:.1e}")
    sys.exit(speedup < LEAST_SPEEDUP or share > MOST_BYTES_OVER_FILE)


if __name__ == "__main__":
    main()
