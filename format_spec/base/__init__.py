"""Errors, limits, sizes, digests, input files and worker threads."""
