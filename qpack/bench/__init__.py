"""`qpack bench`: time whole tokens, loading and what packing gains, and tune the GPU's kernels."""
