"""The GPU backend. It reaches the GPU through the Device interface in runtime/device.py."""
