"""Find damage anywhere in an artifact, and prove that it holds the same model as a GGUF."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import msgspec

from ..format_spec.base.errors import DamageError, MissingSourceError, warn
from ..format_spec.base.input_file import StrPath
from ..format_spec.base.workers import Progress, Tally, in_order
from ..format_spec.store import Store
from .unpack import source_bytes


class Verification(msgspec.Struct, frozen=True):
    ok: bool
    problems: list[str]
    source_checked: bool


def verify(
    artifact: StrPath, source: StrPath | None = None, progress: Progress | None = None
) -> Verification:
    try:
        with Store(artifact, source) as store:
            store.require_artifact()
            return _verify(store, source is not None, progress)
    except DamageError as error:
        return Verification(False, [str(error)], False)


def _verify(store: Store, source_given: bool, progress: Progress | None) -> Verification:
    try:
        store.open_sources()
    except MissingSourceError as error:
        if source_given:
            raise
        warn(f"only the manifest was checked: {error}")
        return Verification(True, [], False)
    if store.manifest.weightless or not source_given:
        problems = _damaged_chunks(store, progress)
        return Verification(not problems, problems, store.manifest.weightless)
    try:
        store.check_padding()
        problems = _differences_from_source(store, progress)
    except DamageError as error:
        # Comparing checks every digest too, but stops at the first that fails.
        return Verification(False, _damaged_chunks(store, progress) or [str(error)], False)
    return Verification(not problems, problems, True)


def _damaged_chunks(store: Store, progress: Progress | None) -> list[str]:
    def attempt(check: Callable[[], object], nbytes: int) -> tuple[str | None, int]:
        try:
            check()
        except DamageError as error:
            return str(error), nbytes
        return None, nbytes

    tensors = store.manifest.tensors
    jobs = [partial(attempt, check, 0) for check in store.surrounding_checks()]
    jobs += [
        partial(attempt, partial(store.read_chunk, tensor, i), len(tensor.chunks.span(i)))
        for tensor in tensors
        for i in range(tensor.chunks.count)
    ]
    problems, tally = [], Tally(sum(tensor.chunks.nbytes for tensor in tensors), progress)
    with closing(in_order(jobs)) as results:
        for problem, nbytes in results:
            problems += [problem] if problem else []
            tally.add(nbytes)
    return problems


def _differences_from_source(store: Store, progress: Progress | None) -> list[str]:
    problems = []
    tally = Tally(sum(source.nbytes for source in store.manifest.sources), progress)
    for index, file in enumerate(store.find_sources()):
        offset, found = 0, bytearray()
        with closing(source_bytes(store, index)) as pieces:
            for name, piece in pieces:
                found = found if len(found) == len(piece) else bytearray(len(piece))
                file.read_into(memoryview(found), offset)
                if found != piece.data:
                    where = "its header or gaps" if name is None else f"tensor {name!r}"
                    problems.append(f"{file.path} differs from {store.path} in {where}")
                offset += len(piece)
                tally.add(len(piece))
    return list(dict.fromkeys(problems))
