// Shared memory, with detection of races. Two threads race if they touch the same cell, one writes,
// and no barrier lies between. A cell is as wide as the kernel's narrowest store.
#pragma once

#include <vector>

#include "program.h"

// Time is counted in barriers: those of the thread block, and those of the thread's own warp.
struct Thread {
  u32 warp, lane, warp_time;
};

// The warps that have touched a cell since the last block barrier, and the lanes that have since
// their warp's last barrier. The lanes matter only while there is one warp.
struct Visitors {
  u32 block_time = 0, warp_time = 0, warps = 0, lanes = 0;

  bool has_other_than(Thread thread, u32 now) const {
    if (block_time != now) return false;
    return warps != 1u << thread.warp || (warp_time == thread.warp_time && lanes != 1u << thread.lane);
  }

  void add(Thread thread, u32 now) {
    if (block_time != now) warps = lanes = 0;
    if (warp_time != thread.warp_time) lanes = 0;
    *this = {now, thread.warp_time, warps | 1u << thread.warp, lanes | 1u << thread.lane};
  }
};

class SharedMemory {
 public:
  SharedMemory(i64 bytes, int cell_bytes)
      : shift(__builtin_ctz(cell_bytes)), data(bytes), cells((bytes >> shift) + 1) {}

  void start_thread_block() { start = ++now; }
  void pass_block_barrier() { now++; }

  u8* visit(Thread thread, u64 offset, int width, bool is_store) {
    for_cells(offset, width, [&](Cell& cell) {
      const auto fail = [&](const char* before, const char* after) {
        throw Fault{before + std::to_string(offset) + after};
      };
      if (cell.in_flight_since >= start) fail("shared memory at ", " is used before the wait for its cp.async");
      if (cell.writers.has_other_than(thread, now) || (is_store && cell.readers.has_other_than(thread, now))) {
        fail(is_store ? "shared-memory race: write at " : "shared-memory race: read at ", " needs a barrier before it");
      }
      if (!is_store && cell.writers.block_time < start) fail("read of unwritten shared memory at ", "");
      (is_store ? cell.writers : cell.readers).add(thread, now);
    });
    return &data[offset];
  }

  void start_copy(u64 offset, int width) {
    for_cells(offset, width, [&](Cell& cell) { cell.in_flight_since = now; });
  }

  // Only its own thread sees a finished cp.async at once. To the others it is a store like any.
  void finish_copy(Thread thread, u64 offset, int width) {
    for_cells(offset, width, [&](Cell& cell) {
      cell.in_flight_since = 0;
      cell.writers.add(thread, now);
    });
  }

 private:
  struct Cell {
    Visitors readers, writers;
    u32 in_flight_since = 0;
  };

  template <class Function>
  void for_cells(u64 offset, int width, Function function) {
    for (u64 index = offset >> shift; index <= (offset + width - 1) >> shift; index++) function(cells[index]);
  }

  int shift;
  std::vector<u8> data;
  std::vector<Cell> cells;
  u32 start = 0, now = 0;
};
