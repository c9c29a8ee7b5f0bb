"""The CPU backend: C++ kernels that are compiled at first use, and NumPy as their reference."""
