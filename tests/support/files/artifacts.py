"""Shortcuts for making artifacts, and for checking that they lose nothing."""

import tempfile
from pathlib import Path
from unittest import mock

import qpack
from qpack.converter.unpack import unpack
from qpack.format_spec.artifact import manifest
from .raw_gguf import write_mixed

LAYOUT_OPTIONS = {
    "mma16": {"arch": "sm_80"},
    "row32": {"arch": "sm_70"},
    "row32-wide": {"arch": "sm_70", "scales": "wide"},
}
MODE_OPTIONS = {
    "self-contained": {},
    "compressed": {"compress": True},
    "weightless": {"weightless": True},
}


def chunks_of(nbytes):
    """A context in which small tensors are cut into several chunks."""
    return mock.patch.object(manifest, "CHUNK_BYTES", nbytes)


def convert(model, name="model.qpack", chunk_bytes=manifest.CHUNK_BYTES, **options):
    """Write the artifact beside the model."""
    with chunks_of(chunk_bytes):
        qpack.convert(model, model.with_name(name), **options)
    return model.with_name(name)


def convert_mixed(folder, **options):
    """A GGUF of many types, and its artifact, in which the larger tensors have several chunks."""
    model = write_mixed(folder / "model.gguf")
    return model, convert(model, **{"chunk_bytes": 10_000} | options)


def unpacked(artifact, source=None):
    with tempfile.TemporaryDirectory() as folder:
        (path,) = unpack(artifact, Path(folder, "unpacked.gguf"), source)
        return path.read_bytes()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
