"""The developers' benchmarks of the CPU."""

from benchmarks import cpu_matmul, cpu_packing, cpu_threads
from qpack.bench import random_model, tokens
from .helpers import invoke


def test_each_matmul_is_checked_as_it_is_timed(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "PROMPT_TOKENS", 8)
    (found,) = invoke(cpu_matmul.main, "Q4_K", "--json")["matmuls"]
    assert (found["layout"], found["correct"]) == ("q4_k/mma16", True)
    monkeypatch.setattr(cpu_matmul, "_laid_out", lambda layout, blocks: blocks)
    assert "q4_k/mma16 (WRONG)" in invoke(cpu_matmul.main, "Q4_K", status=1)


def test_packing_is_in_gigabytes_of_raw_blocks(monkeypatch):
    monkeypatch.setattr(cpu_packing, "_ROWS", 16)
    seconds = 16 * 16 * 144 / 2e9
    monkeypatch.setattr(cpu_packing.timeit, "repeat", lambda work, **_: [work().size and seconds])
    assert invoke(cpu_packing.main, "q4_k/mma16").split()[-3:] == ["2.00"] * 3


def test_threads_double_up_to_all(tmp_path, monkeypatch):
    assert cpu_threads.thread_counts(12) == [1, 2, 4, 8, 12]
    monkeypatch.setattr(cpu_threads, "thread_count", lambda: 2)
    monkeypatch.setattr(cpu_threads, "_SIZES", random_model.ModelSizes(1, 256, 128, 256, 32))
    monkeypatch.setattr(tokens, "DECODED_TOKENS", 1)
    assert [found["threads"] for found in invoke(cpu_threads.main, "--json")["runs"]] == [1, 2]
