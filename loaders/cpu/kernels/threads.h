// How a kernel spreads its work over threads. pool.h has the threads themselves.

#include "vectors.h"

using Work = void (*)(const void* context, i64 item);

// Mirrors Threads in structs.py.
struct Threads {
  void (*run)(const Threads&, i64 items, Work, const void* context);
  i64 count;
  // GOMP_parallel of an OpenMP runtime whose threads to use, or null for qpack's own.
  void (*openmp)(void (*)(void*), void*, unsigned threads, unsigned flags);

  // Calls body(item) for each item. Which thread takes an item must not change its result.
  template <class Body>
  void for_each(i64 items, const Body& body) const {
    run(*this, items, [](const void* context, i64 item) { (*static_cast<const Body*>(context))(item); }, &body);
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
