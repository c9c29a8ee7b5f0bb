"""Random texts, and continuing a sequence with one."""

import numpy as np

from qpack.loaders.decoding.text.prompts import shared_length
from qpack.loaders.engine.engine import Feed


def text(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def continue_with(engine, sequence, ids):
    """The last logits of `ids`, from whatever the sequence can keep of them."""
    shared = shared_length(sequence.tokens, ids[:-1])
    kept = sequence.trim(shared)
    assert sequence.tokens == ids[:kept]
    return engine.logits([Feed(sequence, ids[kept:])]), kept
