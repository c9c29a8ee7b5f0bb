"""Weights that a GPU reads from host memory, and its cache of the experts among them."""
