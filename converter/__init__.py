"""GGUF in, artifact out, and back; and the tools that read either."""
