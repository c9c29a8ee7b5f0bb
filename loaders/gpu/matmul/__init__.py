"""Picking the kernels for a product, and running them."""
