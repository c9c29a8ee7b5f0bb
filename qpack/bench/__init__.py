"""`qpack bench`: time qpack's kernels and their baselines in one run."""
