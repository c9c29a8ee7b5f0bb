"""Splits work on tensors into jobs of one chunk, since Ctrl-C waits for jobs that have begun."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from qpack.format_spec.artifact.manifest import Tensor

Result = TypeVar("Result")


def chunk_jobs(
    work: Callable[[Tensor, int], Result], tensors: Iterable[Tensor]
) -> Iterator[Callable[[], Result]]:
    """`work` takes a tensor and the index of one of its chunks."""
    for tensor in tensors:
        for index in range(tensor.chunks.count):
            yield partial(work, tensor, index)
