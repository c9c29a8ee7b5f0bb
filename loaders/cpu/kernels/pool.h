// Runs a job's items on several threads: an OpenMP runtime's, or else a pool of qpack's own.

#include "job.h"
#include "thread_limit.h"

// Where threads wait for a condition. They spin for a moment, and then sleep.
class Signal {
  Monitor monitor;
  int sleepers = 0;

 public:
  // Gives whether it slept.
  template <class Condition>
  bool wait_until(i64 spin_nanoseconds, const Condition& holds) {
    if (holds()) return false;
    const i64 deadline = nanoseconds_now() + spin_nanoseconds;
    for (u32 spins = 1; spins % 64 || nanoseconds_now() < deadline; spins++) {
      if (holds()) return false;
      spin_hint();
    }
    monitor.lock();
    ATOMIC(fetch_add, &sleepers, 1);
    while (!holds()) monitor.wait();
    ATOMIC(fetch_sub, &sleepers, 1);
    monitor.unlock();
    return true;
  }

  // To be called after each change that a condition may depend on.
  void notify() {
    if (!ATOMIC(load_n, &sleepers)) return;
    monitor.lock();
    monitor.wake_all();
    monitor.unlock();
  }
};

// The CPUs that workers run on. If there are none, they inherit those of the thread that starts them.
CpuSet worker_cpus;

// The caller is thread 0 of its job, and the workers are numbered from 1.
class Pool {
  // Kernels keep their panels and sums on the stack.
  static constexpr i64 STACK_BYTES = 2 << 20;
  // In nanoseconds. Workers spin through the Python between two of a model's steps.
  static constexpr i64 WORKER_SPIN = 1'500'000, CALLER_SPIN = 300'000;

  // What workers spin on. A cache line that many threads wrote would take microseconds to pass round.
  alignas(64) u32 generation = 0;
  int wanted = 0;
  Job* job = nullptr;
  struct alignas(64) {
    bool is_in_job;
  } workers[MOST_THREADS] = {};
  alignas(64) Signal new_job, more_wanted, left_job;
  alignas(64) bool is_taken = false;
  int started = 1;
  ThreadLimit limit;

  [[noreturn]] void serve(int number) {
    worker_cpus.bind_this_thread();
    for (;;) {
      more_wanted.wait_until(0, [&] { return number < ATOMIC(load_n, &wanted); });
      const u32 seen = ATOMIC(load_n, &generation);
      ATOMIC(store_n, &workers[number].is_in_job, true);
      if (Job* open = ATOMIC(load_n, &job)) open->take_part(number);
      ATOMIC(store_n, &workers[number].is_in_job, false);
      left_job.notify();
      new_job.wait_until(WORKER_SPIN, [&] { return ATOMIC(load_n, &generation) != seen; });
    }
  }

  // If the system refuses a thread, the others do its share.
  void start_workers(int threads) {
    const auto start = [](void* number) -> void* { shared.serve(reinterpret_cast<i64>(number)); };
    while (started < threads && start_thread(start, reinterpret_cast<void*>(i64(started)), STACK_BYTES)) started++;
  }

  void open_job(Job& own, int threads) {
    if (started < threads) start_workers(threads);
    if (wanted != threads) {
      ATOMIC(store_n, &wanted, threads);
      more_wanted.notify();
    }
    ATOMIC(store_n, &job, &own);
    ATOMIC(fetch_add, &generation, 1);
    new_job.notify();
  }

  // Waits for the workers that are still in the job, and gives whether it slept.
  bool close_job() {
    ATOMIC(store_n, &job, nullptr);
    bool has_slept = false;
    for (int number = 1; number < started; number++) {
      const auto has_left = [&] { return !ATOMIC(load_n, &workers[number].is_in_job); };
      has_slept |= left_job.wait_until(CALLER_SPIN, has_left);
    }
    return has_slept;
  }

 public:
  static Pool shared;

  // False if another caller has the pool.
  bool run(i64 items, int most_threads, Work work, const void* context) {
    if (ATOMIC(exchange_n, &is_taken, true)) return false;
    const i64 start = nanoseconds_now();
    const int threads = limit.allowed(most_threads);
    Job own(items, threads, work, context);
    open_job(own, threads);
    const i64 own_runs = own.take_part(0);
    const i64 own_end = nanoseconds_now();
    const bool has_slept = close_job();
    const i64 end = nanoseconds_now();
    // A worker that keeps its core ends about a run's time after the caller, at the latest.
    const bool has_stalled = has_slept && (end - own_end) * own_runs > 2 * (own_end - start);
    limit.add_job(most_threads, end - start, has_stalled ? end - own_end : 0, end);
    ATOMIC(store_n, &is_taken, false);
    return true;
  }
};

Pool Pool::shared;

void run_on_openmp(const Threads& threads, i64 items, Work work, const void* context) {
  struct Team {
    Job job;
    int arrivals;
  } team{{items, int(threads.count), work, context}, 0};
  const auto take_part = [](void* pointer) {
    Team& team = *static_cast<Team*>(pointer);
    team.job.take_part(ATOMIC(fetch_add, &team.arrivals, 1));
  };
  // OpenMP ends or starts threads whenever a team's size changes, so it is always asked for all.
  threads.openmp(take_part, &team, threads.count, 0);
}

EXPORT void run_on_threads(const Threads& threads, i64 items, Work work, const void* context) {
  if (items > 1 && threads.count > 1) {
    if (threads.openmp) return run_on_openmp(threads, items, work, context);
    if (Pool::shared.run(items, threads.count, work, context)) return;
  }
  work(context, 0, items);
}

EXPORT void allow_cpu(int cpu) { worker_cpus.add(cpu); }

// A forked child has none of its parent's threads.
EXPORT void forget_threads() { Pool::shared = Pool(); }
