"""torch operators and modules over loaded weights."""
