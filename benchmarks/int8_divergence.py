"""How far int8 activations move a model's predictions from the exact ones, on the CPU.

    python -m benchmarks.int8_divergence MODEL TEXT_FILE [--tokens 512]

The text goes through the step of `qpack generate`, so its float16 KV cache counts too.
"""

import argparse
from pathlib import Path

import torch

from qpack.hf import from_pretrained
from qpack.loaders.decoding.decoder import Decoder


@torch.inference_mode()
def log_probabilities(path: str, text: str, tokens: int, activations: str) -> torch.Tensor:
    model, tokenizer = from_pretrained(path, "cpu", activations=activations)
    with model.qpack:
        ids, decoder = torch.tensor(tokenizer.encode(text)[:tokens]), Decoder(model, tokens)
        decoder._step.reserve(len(ids))
        hidden = decoder._step.run(ids, every_position=True)
        return (
            decoder._output_layer.adjust(decoder._output_layer.linear(hidden))
            .double()
            .log_softmax(-1)
        )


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
    divergences = (exact.exp() * (exact - rounded)).sum(-1)
    error = divergences.std() / len(divergences) ** 0.5
    same = (exact.argmax(-1) == rounded.argmax(-1)).double().mean()
    print(f"{len(exact)} tokens: KL divergence {divergences.mean():.5f} ± {error:.5f}")
    print(f"the same top token at {same:.1%}")


if __name__ == "__main__":
    main()
