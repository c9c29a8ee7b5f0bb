"""Find damage in an artifact or a GGUF, and prove that an artifact holds a GGUF's model."""

import hashlib
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice

import msgspec
import safetensors

from qpack.format_spec.base.digests import running_digest
from qpack.format_spec.base.errors import DamageError, FormatError, MissingSourceError, UsageError
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.workers import Progress, Tally, in_order
from qpack.format_spec.gguf.restored import disagreements, source_manifest
from qpack.format_spec.store import Store
from qpack.system.files import name_of_open_file
from .chunk_jobs import Result, chunk_jobs
from .unpack import source_bytes, wrong_digest
from .verify_gguf import sha256_of, starts_as_gguf, tensors_not_finite


class Verification(msgspec.Struct, frozen=True):
    """`sha256` maps the name of each GGUF file to its hash, if that was asked for and is known."""

    ok: bool
    problems: list[str]
    source_checked: bool
    sha256: dict[str, str] | msgspec.UnsetType = msgspec.UNSET


def verify(
    model: StrPath,
    source: StrPath | None = None,
    progress: Progress | None = None,
    sha256: bool = False,
) -> Verification:
    is_gguf = starts_as_gguf(model)
    if is_gguf and source is not None:
        raise UsageError(f"{model} is a GGUF, so it has no source; `qpack diff` compares two")
    try:
        with Store(model, source) as store:
            if is_gguf:
                problems = tensors_not_finite(store, progress)
                result = Verification(not problems, problems, False)
            else:
                if sha256:
                    store.open_sources()
                result = _verify(store, source is not None, progress)
            if sha256 and (result.ok or is_gguf):
                return msgspec.structs.replace(result, sha256=_hashes(store, progress))
            return result
    except (DamageError, FormatError) as error:
        if isinstance(error, FormatError) and not is_gguf:
            raise
        return Verification(False, [str(error)], False)


def _hashes(store: Store, progress: Progress | None) -> dict[str, str]:
    sources = store.manifest.sources
    hashes = {}
    tally = Tally(sum(source.nbytes for source in sources), progress)
    for index, source in enumerate(sources):
        if store.manifest.weightless:
            hashes[source.name] = sha256_of(store.files[1 + index], tally)
            continue
        whole = hashlib.sha256()
        with closing(source_bytes(store, index)) as pieces:
            for _, piece in pieces:
                whole.update(piece.data)
                tally.add(len(piece))
        hashes[source.name] = whole.hexdigest()
    return hashes


def _verify(store: Store, source_given: bool, progress: Progress | None) -> Verification:
    problems = _stock_reader_problems(store)
    try:
        store.open_sources()
    except MissingSourceError as error:
        if source_given:
            raise
        return Verification(False, [*problems, f"its weights cannot be checked: {error}"], False)
    source_checked = source_given or store.manifest.weightless
    if store.manifest.weightless or not source_given:
        found = damaged_chunks(store, progress)
    else:
        try:
            store.check_padding()
            found = _differences_from_source(store, progress)
        except DamageError as error:
            # The comparison verifies checksums too, but stops at the first mismatch.
            found = damaged_chunks(store, progress) or [str(error)]
            source_checked = False
    problems += found or _manifest_mismatches(store)
    return Verification(not problems, problems, source_checked)


def _stock_reader_problems(store: Store) -> list[str]:
    # Opened by descriptor, so that it is the same file and its name need not be UTF-8.
    with store.files[0].descriptor() as fd:
        try:
            with safetensors.safe_open(name_of_open_file(fd, store.files[0].path), "numpy"):
                return []
        except safetensors.SafetensorError as error:
            return [f"{store.path}: the safetensors library cannot open it: {error}"]


def _manifest_mismatches(store: Store) -> list[str]:
    """Compare the manifest with the GGUF's header. Checksums cannot show that it is wrong."""
    source = source_manifest(store.manifest, store.read_gguf_header)
    return [
        f"{store.path} is damaged: its manifest and its GGUF's header disagree on {what}"
        for what in disagreements(store.manifest, source)
    ]


def damaged_chunks(store: Store, progress: Progress | None) -> list[str]:
    """A message for each damaged chunk. Tensors stored as GGUF bytes are also checked whole."""

    def attempt(check: Callable[[], Result]) -> Result | DamageError:
        try:
            return check()
        except DamageError as error:
            return error

    outcomes = map(attempt, store.surrounding_checks())
    problems = [str(outcome) for outcome in outcomes if isinstance(outcome, DamageError)]
    tensors = store.manifest.tensors
    reads = chunk_jobs(store.read_chunk, tensors)
    tally = Tally(sum(tensor.chunks.nbytes for tensor in tensors), progress)
    with closing(in_order(partial(attempt, read) for read in reads)) as chunks:
        for tensor in tensors:
            whole = None if store.stored_tiling(tensor) else running_digest()
            for index, chunk in enumerate(islice(chunks, tensor.chunks.count)):
                if isinstance(chunk, DamageError):
                    problems.append(str(chunk))
                    whole = None
                elif whole:
                    whole.update(chunk.data)
                tally.add(len(tensor.chunks.span(index)))
            if whole and whole.hexdigest() != tensor.digest:
                problems.append(str(wrong_digest(store, tensor)))
    return problems


def _differences_from_source(store: Store, progress: Progress | None) -> list[str]:
    problems = []
    tally = Tally(sum(source.nbytes for source in store.manifest.sources), progress)
    for index, file in enumerate(store.find_sources()):
        offset = 0
        found = bytearray()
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
