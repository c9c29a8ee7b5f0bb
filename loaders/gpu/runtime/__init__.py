"""A GPU behind the Device interface, and the libraries that reach one."""
