// Loads, stores, atomics and cp.async. The first source is an address, and the option its Space.
#pragma once

#include "warp.h"

// Calls use(lane, bytes) with each active lane's place in memory.
template <class Use>
void for_places(Step& step, const Bits& addresses, int space, int width, bool is_store, Use use) {
  step.spaces.start_request(step.instruction.pc);
  for_lanes(step.mask, [&](int lane) {
    use(lane, step.spaces.locate(step.warp.thread(lane), space, addresses[lane], width, is_store));
  });
}

template <class Use>
void with_type_of(const Operand& operand, Use use) {
  const int bytes = operand.bytes();
  bytes == 4 ? use(u32()) : bytes == 8 ? use(u64()) : bytes == 2 ? use(uint16_t()) : use(u8());
}

inline void load(Step& step) {
  const int count = step.instruction.targets;
  with_type_of(step.targets[0], [&]<class T>(T) {
    Lanes<const T*> places;
    for_places(step, step.in(0), step.instruction.option, count * sizeof(T), false,
               [&](int lane, const u8* bytes) { places[lane] = reinterpret_cast<const T*>(bytes); });
    for (int index = 0; index < count; index++) {
      Bits values = {};
      for_lanes(step.mask, [&](int lane) { values[lane] = places[lane][index]; });
      step.out(index, values);
    }
  });
}

inline void store(Step& step) {
  const int count = step.instruction.sources - 1;
  with_type_of(step.sources[1], [&]<class T>(T) {
    Lanes<T*> places;
    for_places(step, step.in(0), step.instruction.option, count * sizeof(T), true,
               [&](int lane, u8* bytes) { places[lane] = reinterpret_cast<T*>(bytes); });
    for (int index = 0; index < count; index++) {
      const Bits values = step.in(1 + index);
      for_lanes(step.mask, [&](int lane) { places[lane][index] = values[lane]; });
    }
  });
}

// The lanes take turns, in order. cas is an exch with an expected value before the new one.
template <auto FUNCTION>
void atomic(Step& step) {
  const Operand& type = step.sources[1];
  const Bits values = step.in(step.instruction.sources - 1), expected = step.in(1);
  const bool compares = step.instruction.sources == 3;
  Bits seen = {};
  for_places(step, step.in(0), GLOBAL, type.bytes(), false, [&](int lane, u8* bytes) {
    std::memcpy(&seen[lane], bytes, type.bytes());
    const u64 result = FUNCTION(type.extend(seen[lane]), values[lane]);
    if (!compares || seen[lane] == expected[lane]) std::memcpy(bytes, &result, type.bytes());
  });
  step.out(0, seen);
}

// The sources are the shared address and the global one, and the option is the width.
inline void copy_async(Step& step) {
  const u32 width = step.instruction.option;
  const Bits offsets = step.in(0);
  Lanes<const u8*> sources;
  for_places(step, step.in(1), GLOBAL, width, false, [&](int lane, const u8* bytes) { sources[lane] = bytes; });
  for_places(step, offsets, SHARED, width, true, [&](int lane, u8* bytes) { std::memcpy(bytes, sources[lane], width); });
  for_lanes(step.mask, [&](u32 lane) {
    step.spaces.shared.start_copy(offsets[lane], width);
    step.warp.copies.push_back({offsets[lane], width, lane, step.warp.committed_groups[lane]});
  });
}

// The option is how many of the newest groups may stay in flight.
inline void wait_for_copies(Step& step) {
  Warp& warp = step.warp;
  std::erase_if(warp.copies, [&](const Copy& copy) {
    const bool is_old = copy.group + step.instruction.option < warp.committed_groups[copy.lane];
    if (!is_old || !(step.mask >> copy.lane & 1)) return false;
    step.spaces.shared.finish_copy(warp.thread(copy.lane), copy.offset, copy.width);
    return true;
  });
}

const Operations ACCESS_OPERATIONS = {
    {"ld", load},
    {"st", store},
    {"atom.add", atomic<[](u64 a, u64 b) { return a + b; }>},
    {"atom.min.s", atomic<[](i64 a, i64 b) { return a < b ? a : b; }>},
    {"atom.min.u", atomic<[](u64 a, u64 b) { return a < b ? a : b; }>},
    {"atom.max.s", atomic<[](i64 a, i64 b) { return a < b ? b : a; }>},
    {"atom.max.u", atomic<[](u64 a, u64 b) { return a < b ? b : a; }>},
    {"atom.and", atomic<[](u64 a, u64 b) { return a & b; }>},
    {"atom.or", atomic<[](u64 a, u64 b) { return a | b; }>},
    {"atom.xor", atomic<[](u64 a, u64 b) { return a ^ b; }>},
    {"atom.exch", atomic<[](u64, u64 b) { return b; }>},
    {"atom.cas", atomic<[](u64, u64 b) { return b; }>},
    {"atom.inc", atomic<[](u64 a, u64 limit) { return a < limit ? a + 1 : 0; }>},
    {"cp.async", copy_async},
    {"cp.commit", [](Step& step) { for_lanes(step.mask, [&](int lane) { step.warp.committed_groups[lane]++; }); }},
    {"cp.wait", wait_for_copies},
};
