"""What speculative decoding gains: `python -m benchmarks.drafts`."""
