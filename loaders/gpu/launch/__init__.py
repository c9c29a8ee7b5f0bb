"""Each kernel's arguments and launch shape."""
