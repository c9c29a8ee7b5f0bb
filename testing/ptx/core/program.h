// A decoded kernel and one launch of it. native.py and program.py mirror these structs.
#pragma once

#include <array>
#include <cstdint>
#include <string>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = ~0u;
// Stands for undefined values: NaN in every float format, and never a valid address.
constexpr u64 POISON = ~u64(0);

template <class T>
using Lanes = std::array<T, WARP>;
using Bits = Lanes<u64>;
using Reals = Lanes<double>;

template <class T, class Function, class... Inputs>
Lanes<T> each_lane(Function function, const Inputs&... inputs) {
  Lanes<T> results;
  for (int lane = 0; lane < WARP; lane++) results[lane] = function(inputs[lane]...);
  return results;
}

template <class Function>
void for_lanes(u32 mask, Function function) {
  for (; mask; mask &= mask - 1) function(__builtin_ctz(mask));
}

enum Format : u8 { F32, F64, F16, BF16 };
enum Space { GLOBAL, SHARED, LOCAL, PARAM, CONST, GENERIC };

// A source's value is its register plus `constant`, cut to its type and extended to 64 bits. So a
// literal uses the register that is always zero, an address has its offset, and `!p` is p + 1.
struct Operand {
  u64 constant;
  u64 type_mask, sign_bit, register_mask;
  i32 slot;
  Format format;
  bool flushes;     // .ftz
  bool is_lenient;  // A source that the instruction may discard, so it may be undefined.
  bool merges;      // A target whose value must be kept for inactive lanes.

  int bytes() const { return __builtin_popcountll(type_mask) / 8; }
  u64 extend(u64 bits) const { return ((bits & type_mask) ^ sign_bit) - sign_bit; }
};

struct Step;
using Operation = void (*)(Step&);

struct Instruction {
  Operation operation;
  i32 pc;
  i32 first_operand;  // Its guard, then its targets, then its sources.
  i32 targets, sources;
  i32 option;
  bool is_guarded, has_effects, needs_whole_warp;
};

// Its last instruction is the jump, which has only a guard. A target past the last block exits.
struct BasicBlock {
  i32 first, jump, target;
  bool starts_with_barrier, has_warp_operation;
};

// For each byte of a small state space, how many are left in its variable.
struct Layout {
  const i32* room;
  i64 bytes;
};

// The device addresses from `start` to `end`. `written` has a flag for each byte, unless all are.
struct Region {
  u64 start, end;
  u8 *data, *written;
  u64* bytes_read;  // If set, it counts the sectors that loads fetch.
};

// What one lane did in a warp's request to global or shared memory.
struct Access {
  i64 request, thread, address;
  i32 pc, width, is_shared, is_store;
};

struct Launch {
  const BasicBlock* blocks;
  const Instruction* instructions;
  const Operand* operands;
  u8* parameters;
  Layout layouts[4];  // By Space.
  bool (*find_region)(u64 address, int width, Region*);
  void (*take_accesses)(const Access*, i64 count);  // If set, gets all of them at the end.
  i64 max_instructions;
  i32 grid[3], block[3];
  i32 block_count, slots;
  i32 narrowest_shared_store;
  i32 truncate_mma_bits;  // Or 0, for exact products.
  bool is_backward;       // Run the last thread block first, and its last warp first.
};

struct Fault {
  std::string message;
  int pc = -1;
};
