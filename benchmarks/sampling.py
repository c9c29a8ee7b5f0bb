"""The time that choosing a token takes, on random logits for a model's vocabulary.

    python -m benchmarks.sampling GGUF

A GGUF that has only a vocabulary will do.
"""

import argparse
import statistics
import time

import numpy as np

from qpack.loaders.decoding.sampling.options import Sampling, choose_sampling
from qpack.loaders.decoding.sampling.sampler import Sampler
from qpack.loaders.decoding.sampling.schema import SchemaConstraint, SchemaVocabulary, grammar_of
from qpack.loaders.decoding.text.prompts import Prompt
from qpack.loaders.decoding.text.reasoning import ReasoningTracker
from qpack.loaders.models.generation_keys import LLAMA_CPP_DEFAULTS, SamplingOptions
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.opening import open_tokenizer

_PROMPT_TOKENS = 4096
_TOKENS = 100


def median_milliseconds(sampler: Sampler, rows: int) -> float:
    random = np.random.default_rng(0)
    seconds = []
    for _ in range(_TOKENS):
        logits = random.normal(0, 3, rows).astype(np.float32)
        started = time.perf_counter()
        sampler.choose(logits)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    header = Header.read(parser.parse_args().gguf, None)
    rows = len(header.strings("tokenizer.ggml.tokens"))
    tokenizer = open_tokenizer(header, rows)
    started = time.perf_counter()
    vocabulary = SchemaVocabulary(tokenizer, rows)
    print(f"{rows:,} tokens; the first schema takes {time.perf_counter() - started:.2f} s")
    prompt = np.random.default_rng(0).integers(rows, size=_PROMPT_TOKENS).tolist()
    # Inside a string, nearly every token is allowed, which is the slowest mask.
    grammar = grammar_of({"type": "array", "items": {"type": "string"}, "minItems": _TOKENS})
    reasoning = ReasoningTracker(tokenizer, Prompt(prompt))
    constraint = SchemaConstraint(vocabulary, grammar, reasoning, [tokenizer.eos_id or 0])
    chat = choose_sampling(SamplingOptions(), LLAMA_CPP_DEFAULTS, {})
    penalized = Sampling(temperature=0, repetition_penalty=1.1, presence_penalty=1)
    samplers = {
        "greedy": Sampler(),
        "greedy, 20 logprobs": Sampler(logprobs=20),
        "greedy, penalties": Sampler(penalized, prompt),
        "temperature alone": Sampler(Sampling()),
        "top-p alone": Sampler(Sampling(top_p=0.95)),
        "chat's defaults": Sampler(chat),
        "chat's defaults, schema": Sampler(chat, constraint=constraint),
    }
    for name, sampler in samplers.items():
        print(f"{name:24} {median_milliseconds(sampler, rows):6.2f} ms")


if __name__ == "__main__":
    main()
