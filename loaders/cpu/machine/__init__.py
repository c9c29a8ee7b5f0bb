"""What the machine and the process give the kernels: instruction sets, and torch's threads."""
