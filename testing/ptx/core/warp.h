// A warp's state, and one instruction's view of it.
#pragma once

#include <map>

#include "numbers.h"
#include "spaces.h"

// The first slots of the register file. SPECIAL_REGISTERS in decoder.py has the same order.
enum Slot { ZERO, LANE_ID, THREAD_ID, BLOCK_SHAPE = THREAD_ID + 3, BLOCK_ID = BLOCK_SHAPE + 3, GRID_SHAPE = BLOCK_ID + 3 };

// A cp.async that its thread has not yet waited for.
struct Copy {
  u64 offset;
  u32 width, lane, group;
};

struct Warp {
  u32 index, time = 0, live = 0;
  std::vector<Bits> registers;
  std::vector<u8> is_defined;
  std::map<int, u32> waiting;  // The lanes at the start of each basic block.
  std::vector<Copy> copies;
  Lanes<u32> committed_groups;
  i64 executed;

  Thread thread(int lane) const { return {index, u32(lane), time}; }

  Bits read(const Operand& operand) const {
    if (!is_defined[operand.slot]) return each_lane<u64>([&] { return operand.extend(POISON); });
    return each_lane<u64>([operand](u64 bits) { return operand.extend(bits + operand.constant); },
                          registers[operand.slot]);
  }

  u32 lanes_where(const Operand& predicate) const {
    const Bits values = read(predicate);
    u32 mask = 0;
    for (int lane = 0; lane < WARP; lane++) mask |= u32(values[lane]) << lane;
    return mask;
  }

  void write(const Operand& operand, u32 mask, const Bits& values) {
    const Bits cut = each_lane<u64>([operand](u64 bits) { return operand.extend(bits) & operand.register_mask; }, values);
    Bits& target = registers[operand.slot];
    if (mask == live || !operand.merges) {
      target = cut;
    } else {
      if (!is_defined[operand.slot]) target.fill(operand.register_mask);
      for_lanes(mask, [&](int lane) { target[lane] = cut[lane]; });
    }
    is_defined[operand.slot] = true;
  }

  void undefine(const Operand& operand, u32 mask) {
    if (mask == live || !operand.merges) is_defined[operand.slot] = false;
    else if (is_defined[operand.slot]) write(operand, mask, each_lane<u64>([] { return POISON; }));
  }
};

struct Step {
  const Launch& launch;
  Spaces& spaces;
  Warp& warp;
  const Instruction& instruction;
  const Operand *targets, *sources;
  u32 mask;

  Bits in(int index) const { return warp.read(sources[index]); }
  Reals real(int index, int element = 0) const { return decode(in(index), sources[index], element); }
  void out(int index, const Bits& values) { warp.write(targets[index], mask, values); }

  void require_whole_warp() const {
    if (mask != WHOLE_WARP) throw Fault{"divergent warp operation: it needs all 32 lanes"};
  }
};

using Operations = std::map<std::string, Operation>;
