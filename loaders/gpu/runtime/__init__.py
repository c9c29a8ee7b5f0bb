"""The Device interface to a GPU, its CuPy implementation, and NVIDIA's libraries."""
