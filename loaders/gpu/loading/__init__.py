"""Uploading weights to a GPU."""
