"""Compare two models, each a GGUF or an artifact."""

import math
from collections.abc import Iterator
from contextlib import closing
from difflib import unified_diff
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from qpack.format_spec.artifact.manifest import Manifest, Tensor
from qpack.format_spec.base.digests import running_digest
from qpack.format_spec.base.errors import DamageError, MissingSourceError, warn
from qpack.format_spec.base.workers import Progress, Tally, in_order
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.store import Store
from .inspect import whole_value
from .summary import Size, size_of

# Both are multiples of every block size. A read is about one chunk, and a decoded batch fits in the
# CPU's cache.
_WEIGHTS_READ_AT_ONCE = 1 << 23
_WEIGHTS_DECODED_AT_ONCE = 1 << 17


class Change(msgspec.Struct, frozen=True):
    """One difference between two models. `a` or `b` is None if that model lacks the item."""

    name: str
    a: Any
    b: Any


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
    metadata: list[Change]
    chat_templates: dict[str, list[str]]
    added: list[str]
    removed: list[str]
    reshaped: list[Change]
    retyped: list[Change]
    changed: list[str]
    packing: list[PackingChange] | None
    values: list[ValueChange] | None


def diff(
    a: Store, b: Store, *, values: bool, weights_only: bool, progress: Progress | None = None
) -> Difference:
    pairs = [(tensor, b.tensors[name]) for name, tensor in a.tensors.items() if name in b.tensors]
    alike = [(x, y) for x, y in pairs if (x.type.id, x.shape) == (y.type.id, y.shape)]
    digests_a = _source_digests(a, [x for x, _ in alike], progress)
    digests_b = _source_digests(b, [y for _, y in alike], progress)
    changed = [x.name for x, _ in alike if digests_a[x.name] != digests_b[x.name]]
    unchanged = {x.name for x, _ in alike}.difference(changed)

    metadata = _metadata_changes(a.manifest, b.manifest)
    added = [name for name in b.tensors if name not in a.tensors]
    removed = [name for name in a.tensors if name not in b.tensors]
    packing = None
    if a.is_artifact and b.is_artifact and not weights_only:
        packing = _packing_changes(a.manifest, b.manifest, pairs)
    differing = [(x, y) for x, y in pairs if x.name not in unchanged]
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
        reshaped=[Change(x.name, x.shape, y.shape) for x, y in pairs if x.shape != y.shape],
        retyped=[
            Change(x.name, x.type.name, y.type.name) for x, y in pairs if x.type.id != y.type.id
        ],
        changed=changed,
        packing=packing,
        values=_value_changes(a, b, differing, progress) if values else None,
    )


def _source_digests(
    store: Store, tensors: list[Tensor], progress: Progress | None
) -> dict[str, str]:
    if store.is_artifact:
        return {tensor.name: tensor.digest for tensor in tensors}

    digests, tally = {}, Tally(sum(tensor.nbytes for tensor in tensors), progress)
    # A job is one chunk, since Ctrl-C waits for the jobs that have begun.
    jobs = (partial(store.read_chunk, t, i) for t in tensors for i in range(t.chunks.count))
    with closing(in_order(jobs)) as chunks:
        for tensor in tensors:
            whole = running_digest()
            for chunk in islice(chunks, tensor.chunks.count):
                whole.update(chunk.data)
                tally.add(len(chunk))
            digests[tensor.name] = whole.hexdigest()
    return digests


def _metadata_changes(a: Manifest, b: Manifest) -> list[Change]:
    changes = []
    for key in sorted(a.metadata.keys() | b.metadata.keys()):
        x, y = a.metadata.get(key), b.metadata.get(key)
        if x is None or y is None or x.digest != y.digest:
            changes.append(Change(key, x and x.preview, y and y.preview))
    return changes


def _text_changes(a: Store, b: Store, key: str) -> list[str]:
    try:
        texts = [whole_value(one, key) if key in one.manifest.metadata else "" for one in (a, b)]
    except (DamageError, MissingSourceError) as error:
        warn(f"the change to {key!r} is not shown: {error}")
        return []
    if not all(isinstance(text, str) for text in texts):
        return []
    before, after = (text.split("\n") if text else [] for text in texts)
    return list(unified_diff(before, after, str(a.path), str(b.path), lineterm=""))


def _packing_changes(
    a: Manifest, b: Manifest, pairs: list[tuple[Tensor, Tensor]]
) -> list[PackingChange]:
    facts: dict[tuple[str, str, str], list[str]] = {
        ("version", "{}.{}".format(*a.version), "{}.{}".format(*b.version)): [],
        ("target arch", a.target.arch, b.target.arch): [],
        ("target family", a.target.family, b.target.family): [],
    }
    for name in sorted(a.layouts.keys() & b.layouts.keys()):
        facts[f"contract of {name}", a.layouts[name].digest, b.layouts[name].digest] = []
    for x, y in pairs:
        facts.setdefault(("layout", x.layout, y.layout), []).append(x.name)
    for x, y in pairs:
        before, after = (", ".join(map(str, t.transforms)) or "none" for t in (x, y))
        facts.setdefault(("transforms", before, after), []).append(x.name)
    return [PackingChange(*fact, names) for fact, names in facts.items() if fact[1] != fact[2]]


def _value_changes(
    a: Store, b: Store, pairs: list[tuple[Tensor, Tensor]], progress: Progress | None
) -> list[ValueChange]:
    if pairs:
        a.open_sources()
        b.open_sources()
    tally = Tally(sum(x.nbytes + y.nbytes for x, y in pairs), progress)
    return [_value_change(a, x, b, y, tally) for x, y in pairs]


def _value_change(a: Store, x: Tensor, b: Store, y: Tensor, tally: Tally) -> ValueChange:
    if x.shape != y.shape:
        return ValueChange(x.name, None, None, "the shapes differ")
    for kind in (x.type, y.type):
        if not kind.decodable:
            return ValueChange(x.name, None, None, f"{kind.name} cannot be decoded")
    largest = squared_error = squared_norm = 0.0
    with np.errstate(invalid="ignore"):
        for before, after in zip(_weights(a, x, tally), _weights(b, y, tally), strict=True):
            error = np.abs(after - before)
            if not np.isfinite(error).all():
                return ValueChange(x.name, None, None, "some values are not finite")
            largest = max(largest, float(error.max()))
            squared_error += float(np.square(error).sum())
            squared_norm += float(np.square(before).sum())
    if squared_error and not squared_norm:
        return ValueChange(x.name, largest, None, "the first is all zeros")
    return ValueChange(x.name, largest, math.sqrt(squared_error / (squared_norm or 1)))


def _weights(store: Store, tensor: Tensor, tally: Tally) -> Iterator[np.typing.NDArray[np.float64]]:
    kind = tensor.type
    read, decoded = (
        weights // kind.block_weights * kind.block_bytes
        for weights in (_WEIGHTS_READ_AT_ONCE, _WEIGHTS_DECODED_AT_ONCE)
    )
    for start in range(0, tensor.nbytes, read):
        blocks = store.read_source(tensor, range(start, min(start + read, tensor.nbytes)))
        tally.add(len(blocks))
        for at in range(0, len(blocks), decoded):
            yield decode(kind, blocks[at : at + decoded]).astype(np.float64)
