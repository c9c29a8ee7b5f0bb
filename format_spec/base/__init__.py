"""Errors, limits, sizes, checksums, input files and worker threads."""
