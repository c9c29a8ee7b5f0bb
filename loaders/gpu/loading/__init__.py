"""Bringing weights onto a GPU."""
