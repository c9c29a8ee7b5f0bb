"""The parts of the benchmark that time and tune single matmuls on a GPU."""
