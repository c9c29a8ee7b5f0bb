"""`python -m qpack`."""

from .cli import main

main(prog_name="qpack")
