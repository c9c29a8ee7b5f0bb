"""Artifacts written by earlier releases. If one of these fails, fix the code, never the file."""

import hashlib
from pathlib import Path

import gguf
import msgspec
import numpy as np
import pytest

from qpack.converter.unpack import unpack
from qpack.converter.verify import verify
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, recognise
from qpack.format_spec.store import Store
from tests.support.files import forge, independent_reader
from tests.support.oracle import weights_of_tile

GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden"
ARTIFACTS = sorted(GOLDEN.rglob("*.qpack"))
each_artifact = pytest.mark.parametrize("artifact", ARTIFACTS, ids=lambda path: path.stem)


def sources_of(artifact):
    return [
        artifact.with_name(source["name"]) for source in forge.read_manifest(artifact)["sources"]
    ]


def true_values(artifact):
    return {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for source in sources_of(artifact)
        for tensor in gguf.GGUFReader(source).tensors
    }


def test_no_golden_file_was_rewritten_or_removed():
    lines = (GOLDEN / "SHA256SUMS").read_text(encoding="utf-8").splitlines()
    found = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}"
        for path in [*ARTIFACTS, *GOLDEN.rglob("*.gguf")]
    ]
    assert sorted(found) == sorted(lines)


def test_every_shipped_layout_has_a_golden_file_in_each_mode_and_is_unchanged():
    covered = set()
    for artifact in ARTIFACTS:
        with Store(artifact) as store:
            for name, contract in store.manifest.layouts.items():
                assert recognise(contract) == LAYOUTS[name], "a changed layout needs a new name"
                covered.add((name, store.manifest.storage, store.manifest.requires))
    modes = [("self-contained", ()), ("self-contained", ("zstd",)), ("weightless", ())]
    tiled = [name for name, layout in LAYOUTS.items() if layout.variant != RAW]
    assert covered >= {(name, *mode) for name in tiled for mode in modes}


@each_artifact
def test_qpack_restores_its_gguf(artifact, tmp_path):
    sources = sources_of(artifact)
    restored = unpack(artifact, tmp_path / "out")
    assert [path.read_bytes() for path in restored] == [path.read_bytes() for path in sources]
    assert verify(artifact, sources[0]).ok


@each_artifact
def test_the_independent_reader_restores_its_gguf(artifact):
    expected = {source.name: source.read_bytes() for source in sources_of(artifact)}
    assert independent_reader.restore(artifact) == expected


@each_artifact
def test_its_values_are_those_of_its_gguf(artifact):
    expected = true_values(artifact)
    with Store(artifact) as store:
        store.open_sources()
        assert store.tensors.keys() == expected.keys()
        for name, tensor in store.tensors.items():
            values = decode(tensor.type, store.read_source(tensor, range(tensor.nbytes)))
            np.testing.assert_array_equal(values.reshape(tensor.shape), expected[name])
            if tiling := store.stored_tiling(tensor):
                assert_first_tile_means(store.read_chunk(tensor, 0), tiling, expected[name])


def assert_first_tile_means(chunk, tiling, expected):
    """Read in place, since undoing a layout would also undo a mistake in it."""
    contract = tiling.tiled
    as_json = msgspec.to_builtins(contract)
    tile = independent_reader.gather_tiles(chunk.tobytes(), as_json, tiling.blocks)[0, 0]
    corner = expected.reshape(-1, *expected.shape[-2:])[0, : contract.rows, : contract.cols]
    np.testing.assert_array_equal(weights_of_tile(contract, tile)[: len(corner)], corner)
