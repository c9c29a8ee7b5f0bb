"""A table that stays in the file: what is read of it, what is checked, and the engine's lookups."""

import os
import time
import tracemalloc

import gguf
import numpy as np
import pytest

import qpack
from qpack.converter import packing
from qpack.format_spec.base.errors import DamageError, FormatError, QpackWarning
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.store import Store
from qpack.loaders.engine import decoder
from qpack.loaders.engine.engine import Feed
from qpack.loaders.engine.forecast import Forecast
from qpack.loaders.engine.processors import backend_for
from qpack.loaders.operators.table_rows import Table, TableRows
from testing.engines import all_logits, logits_in_chunks, open_engine
from testing.models import random_blocks, write_gguf
from tests.loaders.engine.texts import text
from tests.support.commands import run_json
from tests.support.cpu import worst_error
from tests.support.llama_cpp import Tiny

NAME = "per_layer_token_embd.weight"
TABLE = random_blocks("Q8_0", 3001, 160)
ROW_BYTES = 170
IDS = np.array([3000, 0, 1500, 1501, 0, 17])
KIB = 1024
FORMS = {
    "gguf": None,
    "packed": {},
    "weightless": {"weightless": True},
    "compressed": {"compress": True},
    "tiles": {},
    "compressed tiles": {"compress": True},
}


def write_form(folder, form, monkeypatch):
    """An older converter packed the table into tiles, as it did any matrix."""
    path = write_gguf(folder / "m.gguf", {NAME: TABLE})
    if FORMS[form] is None:
        return path
    with monkeypatch.context() as older:
        if form.endswith("tiles"):
            older.setattr(packing, "is_large_table", lambda _: False)
        qpack.convert(path, folder / "m.qpack", **FORMS[form])
    return folder / "m.qpack"


def write_sparse(path, rows):
    """Only its last rows are not holes."""
    writer = gguf.GGUFWriter(path, "unknown")
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor_info(NAME, (rows, ROW_BYTES), np.dtype(np.uint8), rows * ROW_BYTES, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        start = gguf.GGUFWriter.ggml_pad(file.seek(0, os.SEEK_END), writer.data_alignment)
        file.seek(start + (rows - 4) * ROW_BYTES)
        file.write(TABLE.data[:4].tobytes())
    return path


def overwrite_row(path, row, data):
    """It restores the file's time, as `cp -p` would."""
    with Store(path) as store:
        store.open_sources()
        tensor = store.tensor(NAME)
        target = store.file_of(tensor).path
        offset = store.offset_of(tensor) + row * ROW_BYTES
    before = target.stat()
    with target.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def let_the_clock_tick():
    time.sleep(0.03)


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a file."""
    sizes = []
    read_scattered = InputFile.read_scattered

    def counting(file, wanted):
        wanted = list(wanted)
        sizes.extend(out.nbytes for out, _ in wanted)
        read_scattered(file, wanted)

    monkeypatch.setattr(InputFile, "read_scattered", counting)
    return sizes


@pytest.mark.parametrize("form", FORMS)
def test_rows_are_the_file_s_at_their_first_use_and_later(tmp_path, monkeypatch, form):
    path = write_form(tmp_path, form, monkeypatch)
    let_the_clock_tick()
    with qpack.load(path, "cpu") as model:
        for ids in (IDS, IDS, np.arange(3001)[::-7]):
            assert np.array_equal(model[NAME].rows(ids), TABLE.values[ids])
        assert np.array_equal(model[NAME].dequantize(rows=slice(760, 790)), TABLE.values[760:790])
        (tensor,) = model.report.tensors
        assert (tensor.home, tensor.nbytes) == ("file", 0)
        assert model.report.file_bytes == TABLE.data.nbytes
        assert "left in the file" in str(model.report)
    with qpack.load(path, "cpu", tables_in_file=False) as model:
        assert model.report.tensors[0].home in ("mapped", "memory")
        assert np.array_equal(model[NAME].rows(IDS), TABLE.values[IDS])


def test_neither_the_start_nor_the_memory_grows_with_the_table(tmp_path, reads):
    costs = []
    for rows in (1 << 20, 1 << 20, 1 << 28):
        path = write_sparse(tmp_path / f"{len(costs)}.gguf", rows)
        reads.clear()
        tracemalloc.start()
        with qpack.load(path, "cpu") as model:
            at_start = sum(reads)
            reads.clear()
            found = model[NAME].rows(np.arange(rows - 4, rows))
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert (model.report.nbytes, model.report.file_bytes) == (0, rows * ROW_BYTES)
        assert np.array_equal(found, TABLE.values[:4])
        assert reads == [ROW_BYTES] * 4
        costs.append((at_start, peak))
    # The first load also imports modules. The last table has 42 GiB.
    _, (small_start, small_peak), (large_start, large_peak) = costs
    assert large_start == small_start
    assert large_peak < small_peak + 64 * KIB


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
def test_check_counts_no_memory_for_it(tmp_path, arch):
    path = write_sparse(tmp_path / "m.gguf", 1 << 28)
    found = run_json("check", path, "--arch", arch, "--memory", "1GiB")
    assert (found["fits"], found["nbytes"], found["file_bytes"]) == (True, 0, ROW_BYTES << 28)


@pytest.mark.parametrize("form", ["packed", "weightless"])
def test_a_chunk_is_read_whole_only_at_its_first_use(tmp_path, monkeypatch, reads, form):
    path = write_form(tmp_path, form, monkeypatch)
    let_the_clock_tick()
    with qpack.load(path, "cpu") as model:
        reads.clear()
        model[NAME].rows([5, 6])
        model[NAME].rows([7])
    assert reads == [128 * KIB // ROW_BYTES * ROW_BYTES, ROW_BYTES]


def test_a_huge_table_has_no_more_checksums_than_a_large_one(tmp_path):
    with Store(write_sparse(tmp_path / "m.gguf", 1 << 28)) as store:
        (tensor,) = packing.draft_manifest(store.manifest, packing.Options()).tensors
    assert tensor.chunks.count < 66_000


@pytest.mark.parametrize("form", ["packed", "weightless"])
def test_a_damaged_chunk_is_refused_when_it_is_needed(tmp_path, monkeypatch, form):
    path = write_form(tmp_path, form, monkeypatch)
    overwrite_row(path, 1501, TABLE.data[0].tobytes())
    with qpack.load(path, "cpu") as model:
        assert np.array_equal(model[NAME].rows([0]), TABLE.values[:1])
        for _ in range(2):
            with pytest.raises(DamageError, match=r"chunk 1 of tensor .* does not match"):
                model[NAME].rows([0, 1500])


@pytest.mark.parametrize("form", ["gguf", "packed", "weightless"])
def test_a_write_after_the_first_use_is_refused(tmp_path, monkeypatch, form):
    path = write_form(tmp_path, form, monkeypatch)
    let_the_clock_tick()
    with qpack.load(path, "cpu") as model:
        model[NAME].rows([1500])
        overwrite_row(path, 1500, TABLE.data[0].tobytes())
        for _ in range(2):
            with pytest.raises(DamageError, match=r"changed after it was loaded|does not match"):
                model[NAME].rows([1500])


@pytest.mark.parametrize("form", ["gguf", "packed"])
def test_the_file_may_be_renamed_and_deleted(tmp_path, monkeypatch, form):
    path = write_form(tmp_path, form, monkeypatch)
    moved = tmp_path / "moved"
    with qpack.load(path, "cpu") as model:
        for change in (lambda: path.rename(moved), moved.unlink):
            let_the_clock_tick()
            change()
            assert np.array_equal(model[NAME].rows(IDS), TABLE.values[IDS])


def test_a_scale_that_is_not_finite_is_refused_when_it_is_needed(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {NAME: TABLE})
    overwrite_row(path, 17, np.float16("inf").tobytes())
    with qpack.load(path, "cpu") as model, pytest.raises(DamageError, match="first in row 17"):
        model[NAME].rows(IDS)
    with (
        qpack.load(path, "cpu", allow_nonfinite=True) as model,
        pytest.warns(QpackWarning, match="first in row 17"),
    ):
        model[NAME].rows(IDS)


def test_on_a_gpu_a_load_gives_its_rows_too(gpu, tmp_path):
    with qpack.load(write_gguf(tmp_path / "m.gguf", {NAME: TABLE}), "cuda") as model:
        assert model.report.nbytes == 0
        arrays = model[NAME]._backend.arrays_for(None)
        assert np.array_equal(arrays.to_float32(model[NAME].rows(IDS)), TABLE.values[IDS])


def test_a_step_of_gemma_4_reads_one_row_for_each_token(reads):
    path = Tiny("gemma4_text").path()
    with open_engine(path) as engine, Store(path) as store:
        reads.clear()
        all_logits(engine, text(5))
        assert reads == [store.tensor(NAME).row_bytes] * 5
        on_gpu = Forecast.of(store, 80).placements
    (table,) = (placement for placement in on_gpu if placement.tensor.name == NAME)
    assert table.aligned_bytes == 0


def test_row_ids_may_depend_on_a_sequence_s_earlier_tokens(monkeypatch):
    def row_of_the_token_before(earlier, tokens):
        return np.array([0, *earlier, *tokens][len(earlier) : -1])[:, None]

    path = Tiny("gemma4_text").path("F32")
    ids = text(9)
    plain = all_logits(open_engine(path), ids)
    monkeypatch.setattr(decoder, "Table", lambda weight: Table(weight, row_of_the_token_before))
    engine = open_engine(path)
    whole = all_logits(engine, ids)
    assert worst_error(whole, plain) > 1e-3
    assert worst_error(logits_in_chunks(engine, ids, [4, 5]), whole[[3, 4, 8]]) < 1e-4
    feeds = [Feed(engine.new_sequence(), ids[:length]) for length in (3, 6)]
    assert worst_error(engine.logits(feeds), whole[[2, 5]]) < 1e-4


def test_a_row_id_outside_the_table_is_refused(monkeypatch):
    beyond = np.array([[1 << 40]])
    monkeypatch.setattr(decoder, "Table", lambda weight: Table(weight, lambda *_: beyond))
    with pytest.raises(FormatError, match="so no row"):
        all_logits(open_engine(Tiny("gemma4_text").path("F32")), [1])


def test_greedy_decoding_on_a_gpu_replays_a_graph_with_each_token_s_row(gpu):
    path = Tiny("gemma4_text").path()
    engine = open_engine(path, device="cuda", dtype="float32")
    assert engine.weights.report.file_bytes
    choices = list(engine.greedy_choices(engine.new_sequence(), 5, 3))
    assert engine.backend.has_graph
    expected = all_logits(open_engine(path), [5, *(choice.token for choice in choices[:-1])])
    assert [choice.token for choice in choices] == expected.argmax(1).tolist()
    assert np.allclose([choice.logit for choice in choices], expected.max(1), rtol=1e-4)


def look_up_three_rows_a_token(model, dtype):
    """What a processor makes of the rows of two sequences, and the ids of those rows."""
    table = Table(model[NAME], lambda _, tokens: np.add.outer(tokens, [0, 7, 30]), rows_per_token=3)
    rows = TableRows(table, 3)
    backend = backend_for(model, dtype, [], 16)
    out = backend.memory.array([3, table.output_size], dtype, "the rows")
    program = backend.prepare([rows.decode_into(out)], 3, [rows.blocks])
    rows.fill([([], [9, 2]), ([4], [0])])
    program.run()
    return backend.memory.read(out), [9, 16, 39, 2, 9, 32, 0, 7, 30]


@pytest.mark.parametrize("kind", ["Q8_0", "F8_E4M3"])
def test_a_token_may_have_several_rows(tmp_path, kind):
    table = random_blocks(kind, 40, 160)
    tensors = {NAME: table, "w": random_blocks("Q8_0", 16, 32)}
    model = qpack.load(write_gguf(tmp_path / "m.gguf", tensors), "cpu")
    found, ids = look_up_three_rows_a_token(model, "float32")
    assert np.array_equal(found, table.values[ids].reshape(3, -1))


@pytest.mark.parametrize("kind", ["Q8_0", "F8_E4M3"])
def test_a_token_may_have_several_rows_on_a_gpu(gpu, tmp_path, kind):
    table = random_blocks(kind, 40, 160)
    model = gpu.load(write_gguf(tmp_path / "m.gguf", {NAME: table}))
    found, ids = look_up_three_rows_a_token(model, "float16")
    assert np.array_equal(found, table.values[ids].reshape(3, -1).astype(np.float16))
