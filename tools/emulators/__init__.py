"""The Pythons of other systems, on x86-64 Debian: Windows' under Wine, and Arm's under QEMU."""
