"""What the interpreter raises."""


class Fault(Exception):
    """The kernel or its launch did something that is an error, or undefined, on a GPU."""
