// Uses fewer threads while other processes keep the cores busy. A thread that loses its core in the
// middle of an item stalls the whole job for a time slice, and a token has hundreds of jobs.

#include "vectors.h"

// All times are in nanoseconds.
class ThreadLimit {
  // Stalls are judged after this much time in jobs.
  static constexpr i64 PERIOD = 40'000'000;
  // How long to wait before more threads are tried again. Each try that fails doubles it.
  static constexpr i64 FIRST_WAIT = 250'000'000, LONGEST_WAIT = 2'000'000'000;

  int limit = __INT_MAX__;
  i64 job_time = 0, stalled_time = 0;
  i64 wait = FIRST_WAIT, next_try = 0;
  bool is_trying = false;

 public:
  int allowed(int wanted) const { return min(wanted, limit); }

  // A job that could have had `wanted` threads has ended at `now`.
  void add_job(int wanted, i64 duration, i64 stalled, i64 now) {
    job_time += duration;
    stalled_time += stalled;
    if (job_time < PERIOD) return;
    const int used = allowed(wanted);
    if (4 * stalled_time > job_time) {
      limit = max(used * 3 / 4, 1);
      if (is_trying) wait = min(2 * wait, LONGEST_WAIT);
      next_try = now + wait;
      is_trying = false;
    } else if (used == wanted) {
      *this = ThreadLimit();
    } else if (now >= next_try) {
      limit = used + ceil_div(used, 3);
      is_trying = true;
    }
    job_time = 0;
    stalled_time = 0;
  }
};
