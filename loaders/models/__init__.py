"""Reads a model's configuration, tensor mapping and tokenizer from a file, without torch."""
