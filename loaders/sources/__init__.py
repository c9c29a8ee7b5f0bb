"""What a model's name means: a file, a folder, a model of Ollama's, or one on the Hub."""

from .resolve import locate

__all__ = ["locate"]
