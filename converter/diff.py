"""Compare two models, each a GGUF or an artifact."""

import math
from collections.abc import Iterator
from contextlib import closing
from difflib import unified_diff
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from qpack.format_spec.artifact.manifest import Manifest, Tensor
from qpack.format_spec.base.digests import running_digest
from qpack.format_spec.base.errors import DamageError, MissingSourceError, warn
from qpack.format_spec.base.workers import Progress, Tally, in_order
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.store import Store
from .chunk_jobs import chunk_jobs
from .inspect import whole_value
from .summary import Size, size_of

# Both are multiples of every block size. A read is about one chunk, and a decoded batch fits in the
# CPU's cache.
_WEIGHTS_READ_AT_ONCE = 1 << 23
_WEIGHTS_DECODED_AT_ONCE = 1 << 17

Side = TypeVar("Side")


class Change(msgspec.Struct, Generic[Side], frozen=True):
    """One difference between two models. `a` or `b` is None if that model lacks the item."""

    name: str
    a: Side
    b: Side


class PackingChange(msgspec.Struct, frozen=True):
    """A difference in how `tensors` are packed, or with no `tensors`, in the whole artifact."""

    name: str
    a: str
    b: str
    tensors: list[str]


class ValueChange(msgspec.Struct, frozen=True):
    """A tensor's `largest` absolute difference, and its `relative_rms` error, |b - a| / |a|.

    A figure that cannot be computed is None, and `note` says why.
    """

    name: str
    largest: float | None
    relative_rms: float | None
    note: str = ""


class Difference(msgspec.Struct, frozen=True):
    """The result of `diff`. `packing` and `values` are None if they were not compared.

    `chat_templates` has the lines of a unified diff for each template that changed.
    """

    same: bool
    models: list[Size]
    metadata: list[Change[str | None]]
    chat_templates: dict[str, list[str]]
    added: list[str]
    removed: list[str]
    reshaped: list[Change[tuple[int, ...]]]
    retyped: list[Change[str | None]]
    changed: list[str]
    packing: list[PackingChange] | None
    values: list[ValueChange] | None


class _Pair(NamedTuple):
    """The two models' tensors of one name."""

    name: str
    a: Tensor
    b: Tensor

    @property
    def is_reshaped(self) -> bool:
        return self.a.shape != self.b.shape

    @property
    def is_retyped(self) -> bool:
        return self.a.type.id != self.b.type.id


def diff(
    a: Store, b: Store, *, values: bool, weights_only: bool, progress: Progress | None = None
) -> Difference:
    shared = [name for name in a.tensors if name in b.tensors]
    pairs = [_Pair(name, a.tensors[name], b.tensors[name]) for name in shared]
    alike = [pair for pair in pairs if not (pair.is_reshaped or pair.is_retyped)]
    digests_a = _source_digests(a, [pair.a for pair in alike], progress)
    digests_b = _source_digests(b, [pair.b for pair in alike], progress)
    changed = [pair.name for pair in alike if digests_a[pair.name] != digests_b[pair.name]]
    unchanged = {pair.name for pair in alike}.difference(changed)

    metadata = _metadata_changes(a.manifest, b.manifest)
    added = [name for name in b.tensors if name not in a.tensors]
    removed = [name for name in a.tensors if name not in b.tensors]
    packing = None
    if a.is_artifact and b.is_artifact and not weights_only:
        packing = _packing_changes(a.manifest, b.manifest, pairs)
    differing = [pair for pair in pairs if pair.name not in unchanged]
    return Difference(
        same=not (metadata or added or removed or differing or packing),
        models=[size_of(store, str(store.path)) for store in (a, b)],
        metadata=metadata,
        chat_templates={
            change.name: lines
            for change in metadata
            if change.name.startswith("tokenizer.chat_template")
            and (lines := _text_changes(a, b, change.name))
        },
        added=added,
        removed=removed,
        reshaped=[
            Change(pair.name, pair.a.shape, pair.b.shape) for pair in pairs if pair.is_reshaped
        ],
        retyped=[
            Change(pair.name, pair.a.type.name, pair.b.type.name)
            for pair in pairs
            if pair.is_retyped
        ],
        changed=changed,
        packing=packing,
        values=_value_changes(a, b, differing, progress) if values else None,
    )


def _source_digests(
    store: Store, tensors: list[Tensor], progress: Progress | None
) -> dict[str, str]:
    """Those that the manifest lacks, as a GGUF's does, come from reading the tensors."""
    digests = {tensor.name: tensor.digest for tensor in tensors if tensor.digest}
    tensors = [tensor for tensor in tensors if not tensor.digest]
    if not tensors:
        return digests
    store.open_sources()
    tally = Tally(sum(tensor.nbytes for tensor in tensors), progress)
    with closing(in_order(chunk_jobs(store.read_chunk, tensors))) as chunks:
        for tensor in tensors:
            whole = running_digest()
            for chunk in islice(chunks, tensor.chunks.count):
                whole.update(chunk.data)
                tally.add(len(chunk))
            digests[tensor.name] = whole.hexdigest()
    return digests


def _metadata_changes(a: Manifest, b: Manifest) -> list[Change[str | None]]:
    changes = []
    for key in sorted(a.metadata.keys() | b.metadata.keys()):
        before = a.metadata.get(key)
        after = b.metadata.get(key)
        if before is None or after is None or before.digest != after.digest:
            previews = [entry.preview if entry else None for entry in (before, after)]
            changes.append(Change(key, *previews))
    return changes


def _text_changes(a: Store, b: Store, key: str) -> list[str]:
    try:
        before = whole_value(a, key) if key in a.manifest.metadata else ""
        after = whole_value(b, key) if key in b.manifest.metadata else ""
    except (DamageError, MissingSourceError) as error:
        warn(f"the change to {key!r} is not shown: {error}")
        return []
    if not (isinstance(before, str) and isinstance(after, str)):
        return []
    return list(unified_diff(_lines(before), _lines(after), str(a.path), str(b.path), lineterm=""))


def _lines(text: str) -> list[str]:
    return text.split("\n") if text else []


def _packing_changes(a: Manifest, b: Manifest, pairs: list[_Pair]) -> list[PackingChange]:
    facts: dict[tuple[str, str, str], list[str]] = {
        ("version", "{}.{}".format(*a.version), "{}.{}".format(*b.version)): [],
        ("target arch", a.target.arch, b.target.arch): [],
        ("target family", a.target.family, b.target.family): [],
    }
    for name in sorted(a.layouts.keys() & b.layouts.keys()):
        facts[f"contract of {name}", a.layouts[name].digest, b.layouts[name].digest] = []
    for pair in pairs:
        facts.setdefault(("layout", pair.a.layout, pair.b.layout), []).append(pair.name)
    for pair in pairs:
        fact = ("transforms", _transforms(pair.a), _transforms(pair.b))
        facts.setdefault(fact, []).append(pair.name)
    return [
        PackingChange(name, before, after, tensors)
        for (name, before, after), tensors in facts.items()
        if before != after
    ]


def _transforms(tensor: Tensor) -> str:
    return ", ".join(map(str, tensor.transforms)) or "none"


def _value_changes(
    a: Store, b: Store, pairs: list[_Pair], progress: Progress | None
) -> list[ValueChange]:
    if pairs:
        a.open_sources()
        b.open_sources()
    tally = Tally(sum(pair.a.nbytes + pair.b.nbytes for pair in pairs), progress)
    return [_value_change(a, b, pair, tally) for pair in pairs]


def _value_change(a: Store, b: Store, pair: _Pair, tally: Tally) -> ValueChange:
    if pair.is_reshaped:
        return ValueChange(pair.name, None, None, "the shapes differ")
    for kind in (pair.a.type, pair.b.type):
        if not kind.decodable:
            return ValueChange(pair.name, None, None, f"{kind.name} cannot be decoded")
    largest = 0.0
    squared_error = 0.0
    squared_norm = 0.0
    batches = zip(_weights(a, pair.a, tally), _weights(b, pair.b, tally), strict=True)
    with np.errstate(invalid="ignore"):
        for before, after in batches:
            error = np.abs(after - before)
            if not np.isfinite(error).all():
                return ValueChange(pair.name, None, None, "some values are not finite")
            largest = max(largest, float(error.max()))
            squared_error += float(np.square(error).sum())
            squared_norm += float(np.square(before).sum())
    if squared_error and not squared_norm:
        return ValueChange(pair.name, largest, None, "the first is all zeros")
    return ValueChange(pair.name, largest, math.sqrt(squared_error / (squared_norm or 1)))


def _weights(store: Store, tensor: Tensor, tally: Tally) -> Iterator[np.typing.NDArray[np.float64]]:
    kind = tensor.type
    read = _WEIGHTS_READ_AT_ONCE // kind.block_weights * kind.block_bytes
    decoded = _WEIGHTS_DECODED_AT_ONCE // kind.block_weights * kind.block_bytes
    for start in range(0, tensor.nbytes, read):
        blocks = store.read_source(tensor, range(start, min(start + read, tensor.nbytes)))
        tally.add(len(blocks))
        for at in range(0, len(blocks), decoded):
            yield decode(kind, blocks[at : at + decoded]).astype(np.float64)
