"""The format of an artifact (a .qpack file), and readers for it and for GGUF. See SPEC.md."""
