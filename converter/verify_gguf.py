"""Check a GGUF, which has no checksums: that it is whole, and that its numbers are finite."""

import hashlib
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.artifact.scales import first_bad_scale
from qpack.format_spec.base.file_kinds import head_of
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.workers import Progress, Tally, in_order
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES, decode
from qpack.format_spec.store import Store
from .chunk_jobs import chunk_jobs

_BYTES_HASHED_AT_ONCE = 1 << 22


def starts_as_gguf(path: StrPath) -> bool:
    """Whether the file has the magic and a version that qpack reads, so that faults are damage."""
    with closing(InputFile(path)) as file:
        return head_of(file)[:8] in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0")


def tensors_not_finite(store: Store, progress: Progress | None) -> list[str]:
    """A message for each tensor with a scale, or an unquantized value, that is not finite."""
    tensors = [tensor for tensor in store.manifest.tensors if tensor.type.decodable]
    problems = []
    jobs = chunk_jobs(partial(_first_bad_row, store), tensors)
    tally = Tally(sum(tensor.nbytes for tensor in tensors), progress)
    with closing(in_order(jobs)) as found:
        for tensor in tensors:
            rows = [row for row in islice(found, tensor.chunks.count) if row is not None]
            tally.add(tensor.nbytes)
            if not rows:
                continue
            expert, row = divmod(rows[0], tensor.rows)
            where = f"row {row} of expert {expert}" if len(tensor.shape) > 2 else f"row {row}"
            what = f"{store.file_of(tensor).path}: tensor {tensor.name!r}"
            number = "value" if tensor.type.name in WEIGHT_DTYPES else "scale"
            problems.append(f"{what} has a {number} that is not finite, first in {where}")
    return problems


def _first_bad_row(store: Store, tensor: Tensor, index: int) -> int | None:
    chunk = store.read_chunk(tensor, index)
    kind = tensor.type
    if kind.name in WEIGHT_DTYPES:
        is_finite = np.isfinite(decode(kind, chunk))
        block = None if is_finite.all() else int(is_finite.argmin())
    else:
        block = first_bad_scale(kind, chunk)
    if block is None:
        return None
    return (tensor.chunks.span(index).start + block * kind.block_bytes) // tensor.row_bytes


def sha256_of(file: InputFile, tally: Tally) -> str:
    whole = hashlib.sha256()
    for start in range(0, file.size, _BYTES_HASHED_AT_ONCE):
        piece = file.read(start, min(_BYTES_HASHED_AT_ONCE, file.size - start))
        whole.update(piece)
        tally.add(len(piece))
    file.check_unchanged()
    return whole.hexdigest()
