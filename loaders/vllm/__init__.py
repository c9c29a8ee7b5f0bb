"""The plugin through which vLLM serves artifacts and GGUFs."""

# What vLLM calls qpack's quantization method and its load format.
NAME = "qpack"
