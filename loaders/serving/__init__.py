"""Loaded weights as torch modules and transformers models. Only `extras` imports without torch."""
