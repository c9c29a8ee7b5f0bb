"""What can be counted of the thread pool, for more cores than a test's machine has."""

import ctypes
import math

import pytest

from qpack.loaders.cpu import catalog
from qpack.loaders.cpu.engine import find_engine

_PROBES = """
// Threads take part one after another, and only every `step`-th comes at all.
EXPORT i64 share_out(i64 items, int threads, int step, int* times_done) {
  const Work count = [](const void* done, i64 first, i64 end) {
    for (i64 item = first; item < end; item++) ((int*)done)[item]++;
  };
  Job job(items, threads, count, times_done);
  operations = 0;
  for (int number = threads - 1; number >= 0; number--) {
    if (number % step == 0) job.take_part(number);
  }
  return operations;
}

// Writes where each run starts. The first thread is alone, so it steals all of the second's range.
EXPORT i64 list_runs(i64 items, int* firsts) {
  const Work note = [](const void* next, i64 first, i64) { *(*(int**)next)++ = first; };
  return Job(items, 2, note, &firsts).take_part(0);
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
        "#define __atomic_compare_exchange(...) "
        "(operations += 1ll << 32, __atomic_compare_exchange(__VA_ARGS__))\n"
        "#define __atomic_load(...) (operations++, __atomic_load(__VA_ARGS__))\n"
    )
    (library,) = find_engine().libraries(
        [counting + catalog.joined("job.h", "thread_limit.h") + _PROBES]
    )
    library.share_out.restype = ctypes.c_int64
    library.stalled_share.restype = ctypes.c_double
    return library


@pytest.mark.parametrize("items, threads", [(2, 2), (5, 128), (128, 128), (1000, 7), (2048, 128)])
@pytest.mark.parametrize("step", [1, 3, 1000])
def test_each_item_is_done_once_with_few_atomic_writes(probes, items, threads, step):
    times_done = (ctypes.c_int * items)()
    writes, loads = divmod(
        probes.share_out(ctypes.c_int64(items), threads, step, times_done), 1 << 32
    )
    assert set(times_done) == {1}
    # Each write halves what is left of a range.
    assert 0 < writes <= threads * math.ceil(items / threads).bit_length()
    # Each thread looks at its own range and at its victims', and the first one at all.
    assert loads <= writes + threads * (1 + threads.bit_length()) + threads


def test_runs_shrink_and_are_stolen_from_the_end_of_a_range(probes):
    firsts = (ctypes.c_int * 32)()
    runs = probes.list_runs(ctypes.c_int64(32), firsts)
    assert firsts[:runs] == [0, 8, 12, 14, 15, 24, 20, 18, 17, 16]


@pytest.mark.parametrize("wanted, free_cores", [(2, 1), (16, 15), (128, 3)])
def test_fewer_threads_work_while_cores_are_busy_and_all_again_afterwards(
    probes, wanted, free_cores
):
    probes.stalled_share(wanted, free_cores, 4000)
    assert probes.stalled_share(wanted, free_cores, 20_000) < 0.03
    assert probes.allowed(wanted) >= free_cores * 3 // 4
    probes.stalled_share(wanted, wanted, 3000)
    assert probes.allowed(wanted) == wanted
