"""A tokenizer from a GGUF's metadata."""
