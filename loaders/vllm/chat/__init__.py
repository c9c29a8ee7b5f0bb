"""Chat templates in vLLM's server: the parsers that suit one, and limits on rendering it."""
