"""The plugin through which vLLM serves artifacts and GGUFs."""
