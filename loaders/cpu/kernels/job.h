// How the threads that take part in a job share out its items.

#include "threads.h"

constexpr int MOST_THREADS = 1024;

#define ATOMIC(operation, ...) __atomic_##operation(__VA_ARGS__, __ATOMIC_SEQ_CST)

// Each thread works through a range of its own, so that it reads memory in one stream, and then
// steals from others' ranges. So a thread that comes late, or never, holds nothing up.
class Job {
  const i64 items;
  const Work work;
  const void* const context;
  struct alignas(64) {
    i64 taken;
  } ranges[MOST_THREADS];

  // Gives how many items it took. It looks first, since a load leaves a cache line shared.
  i64 take_from(i64 range) {
    const i64 first = items * range / threads;
    const i64 size = items * (range + 1) / threads - first;
    i64 count = 0;
    while (ATOMIC(load_n, &ranges[range].taken) < size) {
      const i64 index = ATOMIC(fetch_add, &ranges[range].taken, 1);
      if (index >= size) break;
      work(context, first + index);
      count++;
    }
    return count;
  }

 public:
  const int threads;

  Job(i64 items, int most_threads, Work work, const void* context)
      : items(items), work(work), context(context), threads(min<i64>(items, most_threads)) {
    for (int range = 0; range < threads; range++) ranges[range].taken = 0;
  }

  // Gives how many items thread `number` took. Thread 0 tries every range, so that no item is left.
  // The others steal only from those 1, 2, 4, 8... further on.
  i64 take_part(int number) {
    if (number >= threads) return 0;
    i64 count = take_from(number);
    for (int distance = 1; distance < threads; distance += number ? distance : 1) {
      count += take_from((number + distance) % threads);
    }
    return count;
  }
};
