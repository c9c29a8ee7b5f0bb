"""The operators that the engine's forward pass is made of, each with its NumPy form."""
