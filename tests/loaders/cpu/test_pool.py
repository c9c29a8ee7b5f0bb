"""What can be counted of the thread pool, for more cores than a test's machine has."""

import ctypes

import pytest

from qpack.loaders.cpu import catalog
from qpack.loaders.cpu.engine import find_engine

_PROBES = """
// Threads take part one after another, and only every `step`-th comes at all.
EXPORT i64 share_out(i64 items, int threads, int step, int* times_done) {
  Job job(items, threads, [](const void* done, i64 item) { ((int*)done)[item]++; }, times_done);
  operations = 0;
  for (int number = threads - 1; number >= 0; number--) {
    if (number % step == 0) job.take_part(number);
  }
  return operations;
}

// Each job takes a millisecond, and stalls for three more with more threads than `free_cores`.
ThreadLimit limit;
i64 now;

EXPORT double stalled_share(int wanted, int free_cores, int jobs) {
  const i64 start = now;
  for (int job = 0; job < jobs; job++) {
    const i64 stalled = limit.allowed(wanted) > free_cores ? 3'000'000 : 0;
    now += 1'000'000 + stalled;
    limit.add_job(wanted, 1'000'000 + stalled, stalled, now);
  }
  return 1 - jobs * 1e6 / (now - start);
}

EXPORT int allowed(int wanted) { return limit.allowed(wanted); }
"""


@pytest.fixture(scope="module")
def probes():
    counting = (
        "long long operations;\n"
        "#define __atomic_fetch_add(...) "
        "(operations += 1ll << 32, __atomic_fetch_add(__VA_ARGS__))\n"
        "#define __atomic_load_n(...) (operations++, __atomic_load_n(__VA_ARGS__))\n"
    )
    (library,) = find_engine().libraries(
        [counting + catalog.joined("job.h", "thread_limit.h") + _PROBES]
    )
    library.share_out.restype = ctypes.c_int64
    library.stalled_share.restype = ctypes.c_double
    return library


@pytest.mark.parametrize("items, threads", [(2, 2), (5, 128), (128, 128), (1000, 7), (2048, 128)])
@pytest.mark.parametrize("step", [1, 3, 1000])
def test_each_item_is_done_once_with_one_atomic_addition(probes, items, threads, step):
    times_done = (ctypes.c_int * items)()
    additions, loads = divmod(
        probes.share_out(ctypes.c_int64(items), threads, step, times_done), 1 << 32
    )
    assert set(times_done) == {1}
    assert additions == items
    # Each thread looks at its own range and at its victims', and the first one at all.
    assert loads <= items + threads * (1 + threads.bit_length()) + threads


@pytest.mark.parametrize("wanted, free_cores", [(2, 1), (16, 15), (128, 3)])
def test_fewer_threads_work_while_cores_are_busy_and_all_again_afterwards(
    probes, wanted, free_cores
):
    probes.stalled_share(wanted, free_cores, 4000)
    assert probes.stalled_share(wanted, free_cores, 20_000) < 0.03
    assert probes.allowed(wanted) >= free_cores * 3 // 4
    probes.stalled_share(wanted, wanted, 3000)
    assert probes.allowed(wanted) == wanted
