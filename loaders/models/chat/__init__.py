"""From OpenAI's messages and tools to the prompt that a chat template writes for them."""
