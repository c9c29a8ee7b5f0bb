// Runs a launch: one thread block at a time, and in it each warp up to its next barrier. A warp
// always runs its earliest basic block that can run, which lets diverged lanes meet again.

#include "accesses.h"
#include "collectives.h"
#include "floats.h"
#include "integers.h"

constexpr char NEVER_WRITTEN[] = "use of a value from a never-written register";

class Scheduler {
 public:
  explicit Scheduler(const Launch& launch)
      : launch(launch), threads(launch.block[0] * launch.block[1] * launch.block[2]),
        warps((threads + WARP - 1) / WARP), spaces(launch, warps.size() * WARP) {
    for (size_t i = 0; i < warps.size(); i++) {
      warps[i].index = launch.is_backward ? warps.size() - 1 - i : i;
      warps[i].registers.resize(launch.slots);
    }
  }

  void run() {
    const i64 count = i64(launch.grid[0]) * launch.grid[1] * launch.grid[2];
    for (i64 i = 0; i < count; i++) run_thread_block(launch.is_backward ? count - 1 - i : i);
    if (launch.take_accesses) launch.take_accesses(spaces.accesses.data(), spaces.accesses.size());
  }

 private:
  void run_thread_block(i64 index) {
    spaces.start_thread_block(index);
    for (Warp& warp : warps) start(warp, index);
    for (bool is_released = false;; is_released = true) {
      for (Warp& warp : warps) advance(warp, is_released);
      if (!all_wait_at_one_barrier()) return;
      spaces.shared.pass_block_barrier();
    }
  }

  void start(Warp& warp, i64 thread_block) {
    const int first = warp.index * WARP;
    warp.live = WHOLE_WARP >> std::max(first + WARP - threads, 0);
    warp.is_defined.assign(launch.slots, false);
    std::fill_n(warp.is_defined.begin(), GRID_SHAPE + 3, true);
    warp.copies.clear();
    warp.committed_groups = {}, warp.executed = 0;
    for (int lane = 0; lane < WARP; lane++) warp.registers[LANE_ID][lane] = lane;
    for (int axis = 0, stride = 1; axis < 3; stride *= launch.block[axis], thread_block /= launch.grid[axis++]) {
      for (int lane = 0; lane < WARP; lane++) {
        warp.registers[THREAD_ID + axis][lane] = (first + lane) / stride % launch.block[axis];
      }
      warp.registers[BLOCK_SHAPE + axis].fill(launch.block[axis]);
      warp.registers[BLOCK_ID + axis].fill(thread_block % launch.grid[axis]);
      warp.registers[GRID_SHAPE + axis].fill(launch.grid[axis]);
    }
    send(warp, warp.live, 0);
  }

  // False if all threads have exited. Those that have are not waited for.
  bool all_wait_at_one_barrier() const {
    int barrier = -1;
    for (const Warp& warp : warps) {
      for (const auto& [index, lanes] : warp.waiting) {
        if (!launch.blocks[index].starts_with_barrier || (barrier >= 0 && barrier != index)) {
          throw Fault{"divergent barrier or warp operation: threads wait for ever",
                      launch.instructions[launch.blocks[index].first].pc};
        }
        barrier = index;
      }
    }
    return barrier >= 0;
  }

  void advance(Warp& warp, bool is_released) {
    for (;; is_released = false) {
      const auto next = std::ranges::find_if(warp.waiting, [&](const auto& entry) {
        const BasicBlock& block = launch.blocks[entry.first];
        return block.starts_with_barrier ? is_released : !block.has_warp_operation || entry.second == warp.live;
      });
      if (next == warp.waiting.end()) return;
      const auto [index, mask] = *next;
      warp.waiting.erase(next);
      run_basic_block(warp, index, mask);
    }
  }

  void run_basic_block(Warp& warp, int index, u32 mask) {
    const BasicBlock& block = launch.blocks[index];
    if ((warp.executed += block.jump - block.first + 1) > launch.max_instructions) {
      throw Fault{"runaway loop: still running after " + std::to_string(launch.max_instructions) + " instructions"};
    }
    const Instruction* instruction = launch.instructions + block.first;
    try {
      for (; instruction < launch.instructions + block.jump; instruction++) execute(warp, *instruction, mask);
      const Operand& condition = launch.operands[instruction->first_operand];
      if (!warp.is_defined[condition.slot]) throw Fault{NEVER_WRITTEN};
      const u32 jumping = mask & warp.lanes_where(condition);
      send(warp, jumping, block.target);
      send(warp, mask ^ jumping, index + 1);
    } catch (Fault& fault) {
      fault.pc = instruction->pc;
      throw;
    }
  }

  void execute(Warp& warp, const Instruction& instruction, u32 mask) {
    const Operand &guard = launch.operands[instruction.first_operand], *targets = &guard + 1;
    const Operand* sources = targets + instruction.targets;
    bool is_defined = warp.is_defined[guard.slot];
    if (instruction.is_guarded && is_defined) {
      const u32 passing = mask & warp.lanes_where(guard);
      if (!passing) return;
      if (instruction.needs_whole_warp && passing != mask) throw Fault{"divergent warp operation"};
      mask = passing;
    }
    for (int i = 0; i < instruction.sources; i++) is_defined &= warp.is_defined[sources[i].slot] | sources[i].is_lenient;
    // NVRTC moves, and computes with, undefined values that it will never use. So they are an error
    // only where they have an effect.
    if (is_defined) {
      Step step{launch, spaces, warp, instruction, targets, sources, mask};
      instruction.operation(step);
    } else if (instruction.has_effects) {
      throw Fault{NEVER_WRITTEN};
    } else {
      for (int i = 0; i < instruction.targets; i++) warp.undefine(targets[i], mask);
    }
  }

  void send(Warp& warp, u32 mask, int index) const {
    if (index >= launch.block_count) warp.live &= ~mask;
    else if (mask) warp.waiting[index] |= mask;
  }

  const Launch& launch;
  const int threads;
  std::vector<Warp> warps;
  Spaces spaces;
};

extern "C" Operation find_operation(const char* name) {
  for (const Operations* table : {&INTEGER_OPERATIONS, &FLOAT_OPERATIONS, &ACCESS_OPERATIONS, &COLLECTIVE_OPERATIONS}) {
    if (table->contains(name)) return table->at(name);
  }
  return nullptr;
}

extern "C" void run(const Launch* launch, void (*report)(const char* message, int pc)) {
  try {
    Scheduler(*launch).run();
  } catch (const Fault& fault) {
    report(fault.message.c_str(), fault.pc);
  }
}
