"""What tests/ and tools/ both use: a GPU's stand-ins, and models with random weights."""
