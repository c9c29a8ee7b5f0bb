"""Timing of single GPU kernels and their baselines."""
