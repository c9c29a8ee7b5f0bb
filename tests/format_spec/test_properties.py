"""Properties of any file. QPACK_FUZZ=100 runs 100 times as many examples, from a fresh seed."""

from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpack import QpackError
from qpack.converter.diff import diff
from qpack.converter.inspect import describe_model, describe_tensor, describe_weight
from qpack.converter.verify import verify
from qpack.format_spec.layouts import moves
from qpack.format_spec.store import Store
from tests.support.files import forge, independent_reader, strategies
from tests.support.files.artifacts import convert, unpacked
from tests.support.files.fuzzing import MODEL, TENSORS, artifact_bytes, examples, model_file
from tests.support.oracle import pack_bit_by_bit

pytestmark = pytest.mark.filterwarnings("ignore::qpack.format_spec.base.errors.QpackWarning")


def use_every_tool(path, other):
    """Each must work or raise a QpackError."""
    with suppress(QpackError):
        verify(path)
    with suppress(QpackError):
        verify(path, other)
    with suppress(QpackError), Store(path) as store, Store(other) as original:
        describe_model(store)
        for tensor in store.manifest.tensors:
            describe_tensor(store, tensor)
            with suppress(QpackError):
                describe_weight(store, tensor, tensor.experts * tensor.rows - 1, tensor.cols - 1)
        diff(original, store, values=True, weights_only=False)


@examples(120)
@given(strategies.ggufs(), strategies.options)
def test_any_gguf_round_trips(content, options):
    with model_file(content) as model:
        artifact = convert(model, **options)
        assert unpacked(artifact) == content
        assert independent_reader.restore(artifact) == {model.name: content}
        assert verify(artifact, model).ok


@examples(150)
@given(strategies.contract_pairs(), st.integers(1, 3), st.integers(1, 3))
def test_any_contract_inverts(contracts, tile_rows, blocks):
    raw, tiled = contracts
    shape = (tile_rows * tiled.rows, blocks * raw.tile_bytes)
    rows = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    matrix = moves.pack(raw, tiled, rows)
    np.testing.assert_array_equal(matrix, pack_bit_by_bit(raw, tiled, rows))
    np.testing.assert_array_equal(moves.unpack(raw, tiled, matrix, blocks), rows)
    as_json = msgspec.to_builtins(contracts)
    assert independent_reader.undo_layout(matrix.tobytes(), *as_json, blocks) == rows.tobytes()


@examples(300)
@given(strategies.mutated(MODEL, within=MODEL.index(TENSORS[0].data)), strategies.options)
def test_a_mutated_gguf_round_trips_or_is_refused(content, options):
    with model_file(content) as model, model_file(MODEL) as original:
        use_every_tool(model, original)
        try:
            artifact = convert(model, **options)
        except QpackError:
            assert list(model.parent.iterdir()) == [model]
        else:
            assert unpacked(artifact) == content


@examples(150)
@given(strategies.options, st.data())
def test_a_mutated_artifact_is_never_accepted(options, data):
    intact = artifact_bytes(**options)
    content = data.draw(strategies.mutated(intact, within=len(intact) - 1))
    with model_file(MODEL) as model:
        artifact = model.with_name("model.qpack")
        artifact.write_bytes(content)
        use_every_tool(artifact, model)
        with suppress(QpackError):
            assert verify(artifact).ok == (content == intact)
        with suppress(QpackError):
            assert unpacked(artifact) == MODEL


@examples(400)
@given(strategies.options, st.data())
def test_a_mutated_manifest_with_a_correct_digest_gives_true_tensors_or_an_error(options, data):
    with model_file(MODEL) as model:
        artifact = model.with_name("model.qpack")
        artifact.write_bytes(artifact_bytes(**options))
        forge.rewrite_manifest(artifact, lambda tree: strategies.mutate_json(data.draw, tree))
        use_every_tool(artifact, model)
        with suppress(QpackError):
            # A changed offset can move a tensor within its gap, but cannot change its bytes.
            restored = unpacked(artifact)
            assert len(restored) == len(MODEL)
            assert all(tensor.data in restored for tensor in TENSORS)
