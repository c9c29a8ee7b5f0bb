"""Quantization types, and the tiles that their blocks are packed into."""
