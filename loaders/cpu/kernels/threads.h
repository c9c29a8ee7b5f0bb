// How a kernel spreads its work over threads. pool.h has the threads themselves.

#include "vectors.h"

// Does the items from `first` to `end`.
using Work = void (*)(const void* context, i64 first, i64 end);

// Mirrors Threads in structs.py.
struct Threads {
  void (*run)(const Threads&, i64 items, Work, const void* context);
  i64 count;
  // GOMP_parallel of an OpenMP runtime whose threads to use, or null for qpack's own.
  void (*openmp)(void (*)(void*), void*, unsigned threads, unsigned flags);

  // Calls body(first, end) for runs of the items, of which there are fewer than 2^32. An item's
  // result must not depend on its thread or its run.
  template <class Body>
  void for_runs(i64 items, const Body& body) const {
    const Work work = [](const void* context, i64 first, i64 end) { (*static_cast<const Body*>(context))(first, end); };
    run(*this, items, work, &body);
  }

  // Calls body(item) for each item.
  template <class Body>
  void for_each(i64 items, const Body& body) const {
    for_runs(items, [&](i64 first, i64 end) {
      for (i64 item = first; item < end; item++) body(item);
    });
  }

  // How many pieces to cut a job of `count` parts into, given its cost in multiplications.
  i64 pieces_for(i64 parts, i64 cost) const { return max(1ll, min(min(parts, 4 * count), cost >> 13)); }

  // Calls body(row) for each row, in as few items as `cost`, that of one row, makes worthwhile.
  template <class Body>
  void for_each_row(i64 rows, i64 cost, const Body& body) const {
    const i64 pieces = pieces_for(rows, rows * cost);
    for_each(pieces, [&](i64 piece) {
      for (i64 row = rows * piece / pieces; row < rows * (piece + 1) / pieces; row++) body(row);
    });
  }
};
