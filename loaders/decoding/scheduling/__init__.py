"""Runs many requests on one engine: who shares a step, and which KV caches are reused."""
