"""qpack's own forward pass, for every architecture. `decoder.py` shows a whole model."""
