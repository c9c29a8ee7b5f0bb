"""transformers models over loaded weights."""
