"""Convert a GGUF into an artifact, or one artifact into another."""

import os
from pathlib import Path

import msgspec

from qpack.format_spec.artifact.container import list_entries
from qpack.format_spec.artifact.manifest import Target
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.workers import Progress
from qpack.format_spec.gguf.shards import model_name, retargeted_name
from qpack.format_spec.layouts.targets import gpus_that_run
from qpack.format_spec.store import Store
from .origin import origin_of
from .output import check_destination, file_to_write, writing
from .packing import Options, draft_manifest
from .summary import Group, group_tensors
from .writer import Writer, reserve_header


class Conversion(msgspec.Struct, frozen=True):
    """The result of `convert`: the `output` path, its size `artifact_bytes`, and its `target`.

    `serves` names the GPUs that can run its layouts, and `groups` lists the tensors by type and
    layout. A dry run gives the size before compression.
    """

    output: str
    dry_run: bool
    storage: str
    target: Target
    serves: str
    sources: list[str]
    source_is_beside: bool
    source_bytes: int
    artifact_bytes: int
    groups: list[Group]


def convert(
    model: StrPath,
    output: StrPath | None,
    options: Options,
    *,
    source: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    name: str | None = None,
) -> Conversion:
    """Without an `output`, it is named after the model's file, or after `name` if there is one."""
    with Store(model, source) as store, origin_of(store) as origin:
        path = _default_path(store, options, name) if output is None else file_to_write(output)
        draft = draft_manifest(origin.manifest, options)
        data_start = reserve_header(draft)
        if dry_run:
            check_destination(path, store.files, force=True)
            size = data_start + sum(entry.nbytes for entry in list_entries(draft))
        else:
            with writing(path, store.files, force) as out:
                Writer(origin, draft, progress).write(out, data_start)
            size = out.position
        return Conversion(
            output=str(path),
            dry_run=dry_run,
            storage=draft.storage,
            target=draft.target,
            serves=gpus_that_run(draft.target.family),
            sources=[file.name for file in draft.sources],
            source_is_beside=os.path.exists(path.with_name(draft.sources[0].local_name)),
            source_bytes=sum(file.nbytes for file in draft.sources),
            artifact_bytes=size,
            groups=group_tensors(draft),
        )


def _default_path(store: Store, options: Options, name: str | None) -> Path:
    if store.is_artifact:
        return Path(retargeted_name(store.path, options.arch))
    return Path(f"{name or model_name(store.path)}.qpack")
