"""The built-in HTTP server: OpenAI's API on `LLM`, with replies in the shape of vLLM's."""
