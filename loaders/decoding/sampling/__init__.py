"""Chooses each token from its logits."""
