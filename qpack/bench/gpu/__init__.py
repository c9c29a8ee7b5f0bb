"""Timing single kernels on a GPU, beside their peers."""
