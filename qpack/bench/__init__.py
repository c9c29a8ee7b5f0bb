"""`qpack bench`: the kernels beside their peers, in one run."""
