"""Choosing the kernels for a matmul, and running them."""
