"""Brings weights into host memory, and checks them on the way."""
