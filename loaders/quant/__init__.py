"""The decoders of the quantization types, in C++ that both the GPU and the CPU compile."""
