"""Opening an engine on a file, and the logits that it gives."""

import numpy as np

from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.models.describe import describe_model
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams


def open_engine(path, context=256, **options):
    """256 is the context in which llama.cpp gave its answers, and LongRoPE depends on it."""
    header = Header.read(path, None)
    return Engine(header, describe_model(read_hparams(header)), context, **options)


def all_logits(engine, ids):
    """Those of every position, from a fresh sequence."""
    return engine.logits([Feed(engine.new_sequence(), list(ids), len(ids))])


def logits_in_chunks(engine, ids, cuts):
    """Those of each chunk's last token."""
    sequence = engine.new_sequence()
    chunks = np.split(np.array(ids), cuts)
    return np.concatenate([engine.logits([Feed(sequence, chunk.tolist())]) for chunk in chunks])
