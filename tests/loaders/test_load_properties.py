"""The loader on any file, and the replay kernel on any contract."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qpack
from qpack.format_spec.artifact.transforms import Tiling
from qpack.format_spec.store import Store
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.runtime.device import Stream
from tests.support.files import forge, strategies
from tests.support.files.artifacts import convert
from tests.support.files.fuzzing import MODEL, TENSORS, artifact_bytes, examples, model_file

pytestmark = pytest.mark.filterwarnings("ignore::qpack.QpackWarning")

load_options = st.sampled_from(
    [
        {"device": "cpu"},
        {},
        {"on_mismatch": "repack"},
        {"arch": "sm_70"},
        {"arch": "sm_70", "on_mismatch": "repack"},
    ]
)


def on_one_device(count):
    return settings(examples(count), deadline=None, suppress_health_check=list(HealthCheck))


def bytes_of(weight):
    return bytes(np.array(weight.raw_blocks().tolist(), np.uint8))


@on_one_device(40)
@given(strategies.ggufs(), strategies.options, load_options)
def test_any_gguf_loads_with_its_own_bytes(gpu, content, converted, loaded):
    with model_file(content) as path, Store(path) as store:
        for file in (path, convert(path, **converted)):
            with qpack.load(file, allow_nonfinite=True, **loaded) as model:
                for name, tensor in store.tensors.items():
                    assert bytes_of(model[name]) == content[tensor.offset :][: tensor.nbytes]
                    if tensor.type.known:
                        assert model[name].dequantize().shape == tensor.shape


@on_one_device(150)
@given(strategies.options, load_options, st.data())
def test_a_mutated_manifest_loads_true_tensors_or_raises(interpreter, converted, loaded, data):
    """The interpreter would fault if a kernel were given an address that the file made up."""
    gpu = interpreter()
    with model_file(MODEL) as path, suppress(qpack.QpackError):
        artifact = path.with_name("model.qpack")
        artifact.write_bytes(artifact_bytes(**converted))
        forge.rewrite_manifest(artifact, lambda tree: strategies.mutate_json(data.draw, tree))
        with qpack.load(artifact, **loaded) as model:
            for weight, tensor in zip(model.values(), TENSORS, strict=False):
                weight.dequantize()
                assert len(bytes_of(weight)) in [len(tensor.data) for tensor in TENSORS]
    assert gpu.device.used == 0


@on_one_device(40)
@given(strategies.contract_pairs(), st.integers(1, 2), st.integers(1, 9), st.integers(1, 3))
def test_the_kernel_replays_and_undoes_any_contract(gpu, contracts, experts, rows, blocks):
    (raw, tiled), device = contracts, gpu.device
    tiling = Tiling(raw, tiled, experts, rows, rows + -rows % tiled.rows, blocks)
    source = np.random.default_rng(0).integers(0, 256, experts * rows * tiling.row_bytes, np.uint8)
    all_rows, held = range(experts * rows), range(tiling.tile_rows)
    with device.active(), device.new_stream() as handle:
        sizes = (source.size, tiling.nbytes, source.size)
        memory = [device.allocate(nbytes, "a test") for nbytes in sizes]
        given_at, tiles, back = (allocation.address for allocation in memory)
        stream, repacker = Stream(device, handle), Repacker(device)
        device.upload(handle, given_at, source)
        device.zero(handle, tiles, tiling.nbytes)
        repacker.apply(stream, tiling, given_at, all_rows, tiles)
        repacker.undo(stream, tiling, tiles, held, back, all_rows)
        assert (device.download(handle, tiles, tiling.nbytes) == tiling.apply(source, held)).all()
        assert (device.download(handle, back, source.size) == source).all()
