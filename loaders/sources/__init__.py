"""What a model's name means: a file, a folder, a model of Ollama's, or one on the Hub."""

from .ollama import Modelfile
from .resolve import locate, modelfile_of

__all__ = ["Modelfile", "locate", "modelfile_of"]
