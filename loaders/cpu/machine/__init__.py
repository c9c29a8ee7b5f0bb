"""What the machine and the process give the kernels: instructions, limits and threads."""
