"""Self-tests, which compare each kernel with NumPy before its first use on a GPU."""
