// How the threads that take part in a job share out its items.

#include "threads.h"

constexpr int MOST_THREADS = 1024;

#define ATOMIC(operation, ...) __atomic_##operation(__VA_ARGS__, __ATOMIC_SEQ_CST)

// Each thread works through a range of its own, and then steals from the ends of others' ranges. So
// a thread that comes late, or never, holds nothing up.
//
// It takes half of what is left at a time, as in guided self-scheduling. The long first runs of
// items read memory in one stream, and the short last ones let the threads finish together.
class Job {
  // The items of a range that no thread has taken yet.
  struct alignas(8) Span {
    u32 first, end;
  };

  const Work work;
  const void* const context;
  struct alignas(64) {
    Span left;
  } ranges[MOST_THREADS];

  // Gives how many runs it took. It looks first, since a load leaves a cache line shared.
  i64 take_from(int range, bool is_own) {
    Span* shared = &ranges[range].left;
    i64 runs = 0;
    for (Span left; ATOMIC(load, shared, &left), left.first < left.end;) {
      const u32 count = ceil_div(left.end - left.first, 2);
      const u32 first = is_own ? left.first : left.end - count;
      Span rest = is_own ? Span{first + count, left.end} : Span{left.first, first};
      if (!ATOMIC(compare_exchange, shared, &left, &rest, false, __ATOMIC_SEQ_CST)) continue;
      work(context, first, first + count);
      runs++;
    }
    return runs;
  }

 public:
  const int threads;

  Job(i64 items, int most_threads, Work work, const void* context)
      : work(work), context(context), threads(min<i64>(items, most_threads)) {
    for (int range = 0; range < threads; range++) {
      ranges[range].left = {u32(items * range / threads), u32(items * (range + 1) / threads)};
    }
  }

  // Gives how many runs thread `number` took. Thread 0 tries every range, so that no item is left.
  // The others steal only from those 1, 2, 4, 8... further on.
  i64 take_part(int number) {
    if (number >= threads) return 0;
    i64 runs = take_from(number, true);
    for (int distance = 1; distance < threads; distance += number ? distance : 1) {
      runs += take_from((number + distance) % threads, false);
    }
    return runs;
  }
};
