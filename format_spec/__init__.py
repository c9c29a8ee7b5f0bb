"""What an artifact is, and how it and its GGUF are read. SPEC.md is the reference."""
