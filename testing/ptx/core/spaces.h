// The state spaces of a launch, which check every load and store.
#pragma once

#include <algorithm>
#include <cstring>

#include "shared_memory.h"

// A generic address is a window plus an offset. Global addresses all lie in the first window.
constexpr int WINDOW_BITS = 60;
constexpr u64 SECTOR_BYTES = 32;

class Spaces {
 public:
  SharedMemory shared;
  std::vector<Access> accesses;

  Spaces(const Launch& launch, int threads)
      : shared(launch.layouts[SHARED].bytes, launch.narrowest_shared_store),
        launch(launch), threads(threads), local(threads * launch.layouts[LOCAL].bytes) {}

  void start_thread_block(i64 index) {
    first_thread = index * threads;
    shared.start_thread_block();
    std::ranges::fill(local, u8(POISON));
  }

  // Starts one warp's execution of a load or a store.
  void start_request(int new_pc) {
    request++, pc = new_pc;
    sectors.clear();
  }

  u8* locate(Thread thread, int space, u64 address, int width, bool is_store) {
    if (space == GENERIC) {
      // A wild address counts as global, where it is out of bounds.
      space = address >> WINDOW_BITS <= PARAM ? address >> WINDOW_BITS : GLOBAL;
      address -= u64(space) << WINDOW_BITS;
    }
    if (address & (width - 1)) fail("misaligned", width, address);
    if (is_store && space >= PARAM) throw Fault{"store to a read-only space"};
    const int own = thread.warp * WARP + thread.lane;
    if (launch.take_accesses && (space == SHARED || space == GLOBAL)) {
      accesses.push_back({request, first_thread + own, i64(address), pc, width, space == SHARED, is_store});
    }
    if (space == GLOBAL || space == CONST) return in_global(address, width, is_store);

    const Layout& layout = launch.layouts[space];
    if (address >= u64(layout.bytes) || layout.room[address] < width) {
      fail(std::string("out-of-bounds ") + std::array{"", "shared", "local", "param"}[space], width, address);
    }
    if (space == SHARED) return shared.visit(thread, address, width, is_store);
    return (space == PARAM ? launch.parameters : &local[own * layout.bytes]) + address;
  }

 private:
  [[noreturn]] static void fail(const std::string& kind, int width, u64 address) {
    throw Fault{kind + " access of " + std::to_string(width) + " bytes at " + std::to_string(address)};
  }

  u8* in_global(u64 address, int width, bool is_store) {
    const Region& region = region_holding(address, width);
    const u64 offset = address - region.start;
    if (region.written && is_store) std::memset(region.written + offset, 1, width);
    if (region.written && !is_store && std::memchr(region.written + offset, 0, width)) {
      throw Fault{"read of unwritten global memory at offset " + std::to_string(offset) + " of " +
                  std::to_string(region.end - region.start) + " bytes"};
    }
    if (region.bytes_read && !is_store && !std::ranges::count(sectors, address / SECTOR_BYTES)) {
      sectors.push_back(address / SECTOR_BYTES);
      *region.bytes_read += SECTOR_BYTES;
    }
    return region.data + offset;
  }

  // Python is asked once for each region that a launch touches. The latest one is kept first.
  const Region& region_holding(u64 address, int width) {
    const auto holds = [&](const Region& one) { return one.start <= address && address <= one.end - width; };
    if (!regions.empty() && holds(regions[0])) return regions[0];
    const size_t index = std::ranges::find_if(regions, holds) - regions.begin();
    if (index == regions.size() && !launch.find_region(address, width, &regions.emplace_back())) {
      fail("out-of-bounds global", width, address);
    }
    std::swap(regions[0], regions[index]);
    return regions[0];
  }

  const Launch& launch;
  const int threads;
  std::vector<u8> local;
  std::vector<Region> regions;
  std::vector<u64> sectors;
  i64 first_thread = 0, request = 0;
  int pc = 0;
};
