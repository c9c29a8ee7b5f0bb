"""How a GPU generates text: torch operators in a CUDA graph, behind `adapter.py`."""
