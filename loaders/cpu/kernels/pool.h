// Runs a job's items on several threads: an OpenMP runtime's, or else a pool of qpack's own.

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include "threads.h"

constexpr int MOST_THREADS = 1024;

#define ATOMIC(operation, ...) __atomic_##operation(__VA_ARGS__, __ATOMIC_SEQ_CST)

// Each thread works through a range of its own, so that it reads memory in one stream, and then
// helps with the others' ranges. So a thread that comes late, or never, holds nothing up.
struct Job {
  i64 items, threads;
  Work work;
  const void* context;
  int arrivals;
  struct alignas(64) {
    i64 taken;
  } ranges[MOST_THREADS];

  static void take_part(void* pointer) {
    Job& job = *static_cast<Job*>(pointer);
    const int own = ATOMIC(fetch_add, &job.arrivals, 1);
    for (int turn = 0; own < job.threads && turn < job.threads; turn++) {
      const i64 range = (own + turn) % job.threads;
      const i64 first = job.items * range / job.threads, end = job.items * (range + 1) / job.threads;
      for (i64 item; (item = first + ATOMIC(fetch_add, &job.ranges[range].taken, 1)) < end;) {
        job.work(job.context, item);
      }
    }
  }
};

class Pool {
  // A worker spins this long for the next job, which bridges the gaps in a model's step.
  static constexpr i64 SPIN_NANOSECONDS = 300'000;
  // Kernels keep their panels and sums on the stack.
  static constexpr i64 STACK_BYTES = 2 << 20;

  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
  int workers = 0, sleepers = 0, wanted = 0, inside = 0;
  bool is_taken = false;
  u32 generation = 0;
  Job* job = nullptr;

  static i64 now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000ll + time.tv_nsec;
  }

  // Yielding now and then lets the awaited thread run, if there are more threads than cores.
  static void pause(u32 spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (spins % 256 == 255) sched_yield();
  }

  void wait_for_job_after(u32 seen, bool may_spin) {
    const i64 deadline = now() + SPIN_NANOSECONDS * may_spin;
    for (u32 spins = 0; spins % 64 || now() < deadline; pause(spins++)) {
      if (ATOMIC(load_n, &generation) != seen) return;
    }
    pthread_mutex_lock(&mutex);
    ATOMIC(fetch_add, &sleepers, 1);
    while (ATOMIC(load_n, &generation) == seen) pthread_cond_wait(&wake, &mutex);
    ATOMIC(fetch_sub, &sleepers, 1);
    pthread_mutex_unlock(&mutex);
  }

  [[noreturn]] void serve(int number) {
    for (;;) {
      const u32 seen = ATOMIC(load_n, &generation);
      const bool is_wanted = number < ATOMIC(load_n, &wanted);
      if (is_wanted) {
        ATOMIC(fetch_add, &inside, 1);
        if (Job* open = ATOMIC(load_n, &job)) Job::take_part(open);
        ATOMIC(fetch_sub, &inside, 1);
      }
      wait_for_job_after(seen, is_wanted);
    }
  }

  // If the system refuses a thread, the others do its share.
  void hire(int count) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    const auto start = [](void* number) -> void* { shared.serve(reinterpret_cast<i64>(number)); };
    for (pthread_t thread; workers < count; workers++) {
      if (pthread_create(&thread, &attributes, start, reinterpret_cast<void*>(i64(workers)))) break;
    }
    pthread_attr_destroy(&attributes);
  }

 public:
  static Pool shared;

  // While one caller has the pool, any other does its job alone.
  void run(Job& own, int threads) {
    if (ATOMIC(exchange_n, &is_taken, true)) return Job::take_part(&own);
    if (workers < threads - 1) hire(threads - 1);
    ATOMIC(store_n, &wanted, threads - 1);
    ATOMIC(store_n, &job, &own);
    ATOMIC(fetch_add, &generation, 1);
    if (ATOMIC(load_n, &sleepers)) {
      pthread_mutex_lock(&mutex);
      pthread_cond_broadcast(&wake);
      pthread_mutex_unlock(&mutex);
    }
    Job::take_part(&own);
    ATOMIC(store_n, &job, nullptr);
    for (u32 spins = 0; ATOMIC(load_n, &inside); spins++) pause(spins);
    ATOMIC(store_n, &is_taken, false);
  }
};

Pool Pool::shared;

EXPORT void run_on_threads(const Threads& threads, i64 items, Work work, const void* context) {
  if (items <= 1 || threads.count == 1) {
    for (i64 item = 0; item < items; item++) work(context, item);
    return;
  }
  Job job;
  job.items = items, job.threads = min(items, threads.count), job.work = work, job.context = context;
  job.arrivals = 0;
  for (int range = 0; range < job.threads; range++) job.ranges[range].taken = 0;
  // OpenMP ends or starts threads whenever a team's size changes, so it is always asked for all.
  threads.openmp ? threads.openmp(Job::take_part, &job, threads.count, 0) : Pool::shared.run(job, threads.count);
}

// A forked child has none of its parent's threads.
EXPORT void forget_threads() { Pool::shared = Pool(); }
