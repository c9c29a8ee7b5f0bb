"""Tells whether a tensor's values can be read now."""

import torch


def is_being_recorded(tensor: torch.Tensor) -> bool:
    """Whether torch.compile or a CUDA graph is recording the work on it, to run it later."""
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
