"""Tiny GGUFs with the quirks of published files, and what llama.cpp gives for each."""
