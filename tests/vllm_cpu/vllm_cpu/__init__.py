"""A platform for tests, on which vLLM's CUDA wheel runs without a GPU.

The scheduler, the layers, the compiler and the server are vLLM's own. Only the operators that its
build for CPUs has in C++ are written here, in torch.
"""


def name_platform():
    return "vllm_cpu.platform.Platform"
