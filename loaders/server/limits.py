"""What one request may ask of the server. docs/serving.md states these."""

BODY_BYTES = 8 << 20
BODY_SECONDS = 60
SCHEMA_BYTES = 256 << 10
# Beside those that are running. A request has `n` choices for each of its prompts.
QUEUED_CHOICES = 256
MESSAGES = 10_000
TOOLS = 1024
TOP_LOGPROBS = 20
STOP_TEXTS = 64
STOP_CHARACTERS = 1024
