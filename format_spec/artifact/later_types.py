"""Tensors of a type that this release knows, in an artifact whose writer did not."""

import math

from msgspec.structs import replace

from qpack.format_spec.layouts.ggml_types import type_by_id
from .manifest import Tensor, cut_into_chunks
from .transforms import raw_chunk_unit


def as_known_now(stated: Tensor) -> Tensor:
    """The tensor as its GGUF describes it to this release, or `stated` if that adds nothing.

    The writer kept the padding after it too, and cut its chunks anywhere. Those of the result hold
    whole rows, and have no checksums: `Store` reads them out of the stated ones.
    """
    kind = type_by_id(stated.type.id)
    if stated.type.block_bytes or not kind.known or stated.cols % kind.block_weights:
        return stated
    nbytes = math.prod(stated.shape) // kind.block_weights * kind.block_bytes
    if nbytes > stated.nbytes:
        return stated
    tensor = replace(
        stated,
        type=kind,
        nbytes=nbytes,
        digest=stated.digest if nbytes == stated.nbytes else "",
        reason=f"the artifact is older than {kind.name}",
    )
    chunks = cut_into_chunks(nbytes, raw_chunk_unit(tensor))
    if stated.chunks.frames:
        # Having frames is what says that the bytes cannot be used where they lie.
        sizes = tuple(len(chunks.span(index)) for index in range(chunks.count))
        chunks = replace(chunks, frames=sizes)
    return replace(tensor, chunks=chunks)
