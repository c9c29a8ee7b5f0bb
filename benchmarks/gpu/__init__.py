"""What developers measure on a GPU, beyond `qpack bench`: `python -m benchmarks.gpu`."""
