"""Speculative decoding: guessing the next tokens, and choosing how many to verify in a step."""
