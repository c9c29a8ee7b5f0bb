// Rounds a token's activations to 8-bit integers, with one step size for each block of columns.
//
// A plane is one such rounding. With several, each rounds what those before it left over, and so
// adds 8 bits: one plane gives `int8`, and three are as precise as float32.

#include "dot.h"
#include "numbers.h"

template <class Tile, int PLANES>
struct Rounded {
  using Plan = DotPlan<Tile::BITS, Tile::ZERO, Tile::GROUP>;
  static constexpr int COLS = Tile::COLS, CHAINS = COLS / 4 / Plan::CHAIN;

  struct Plane {
    i8 values[COLS];
    float step;
    // The value that each chain of dot products starts from, and the sum of each group.
    u32 starts[Plan::OFFSET ? CHAINS : 0];
    float sums[Tile::HAS_MIN ? Tile::GROUPS : 0];
  };

  struct Block {
    Plane planes[PLANES];
    int index;
  };

  // An outlier makes its block's step too coarse for the other columns, which shows if its own
  // weights are zero. Such a block is listed again, with what its planes left over.
  static constexpr int MOST_LISTINGS = PLANES > 1 ? 4 : 1;

  // The activations are divided by `unit`, a power of two, so that no step is subnormal.
  float unit;
  int count;
  Block blocks[0];

  static i64 prepared_bytes(i64 cols) { return sizeof(Rounded) + MOST_LISTINGS * cols / COLS * sizeof(Block); }

  static void prepare(const float* x, i64 cols, u8* prepared) {
    Rounded& token = *reinterpret_cast<Rounded*>(prepared);
    const float largest = largest_magnitude(x, cols);
    const bool is_finite = largest < INFINITE;
    const u32 exponent = min(max(load<u32>(&largest) >> 23, 1u), 253u) << 23;
    token.unit = is_finite ? load<float>(&exponent) : __builtin_nanf("");
    token.count = 0;
    const float shrink = 1 / token.unit, outlier = PLANES > 1 ? 128 * (typical_of(x, cols) * shrink) : 0;
    for (int index = 0; index < cols / COLS; index++) {
      float left[COLS];
      for (int i = 0; i < COLS; i++) left[i] = is_finite ? x[i64(index) * COLS + i] * shrink : 0;
      for (int listing = 0; listing < MOST_LISTINGS; listing++) {
        const float most = max(largest_magnitude(left, COLS), 0x1p-80f);
        Block& block = token.blocks[token.count++];
        block.index = index;
        float step = most / 127;
        for (Plane& plane : block.planes) round_plane(left, step, plane), step /= 254;
        if (!(most > outlier)) break;
      }
    }
  }

  // About the geometric mean of the magnitudes that are not zero, which outliers hardly move.
  static INLINE float typical_of(const float* x, i64 count) {
    u32 exponents = 0, nonzero = 0;
    for (i64 i = 0; i < count; i++) {
      const u32 size = load<u32>(x + i) & 0x7fffffff;
      exponents += size >> 23, nonzero += size != 0;
    }
    const u32 bits = nonzero ? (i64(exponents) << 23) / nonzero : 0x7f800000;
    return load<float>(&bits);
  }

  static INLINE void round_plane(float (&left)[COLS], float step, Plane& plane) {
    int whole[COLS];
    const Real inverse = splat(1 / step);
    for (int i = 0; i < COLS; i += LANES) {
      const Real values = load<Real>(left + i), shifted = multiply_add(values, inverse, splat(ROUNDER));
      store(whole + i, shifted);
      if constexpr (PLANES > 1) store(left + i, multiply_add(ROUNDER - shifted, splat(step), values));
    }
    for (int i = 0; i < COLS; i++) plane.values[i] = i8(whole[i]);
    plane.step = step;
    if constexpr (Plan::OFFSET || Tile::HAS_MIN) add_up(plane);
  }

  static INLINE void add_up(Plane& plane) {
    // Every 16-bit half of a word: the sum of its two values.
    using Halves = Vector<short, Tile::GROUP / 2>;
    for (int group = 0; group < Tile::GROUPS; group++) {
      const Halves both = load<Halves>(plane.values + group * Tile::GROUP);
      const Halves pairs = (Halves(Vector<u16, Tile::GROUP / 2>(both) << 8) >> 8) + (both >> 8);
      constexpr int CHAINS_IN_GROUP = CHAINS / Tile::GROUPS;
      int total = 0;
      UNROLL for (int chain = 0; chain < CHAINS_IN_GROUP; chain++) {
        int halves[2] = {};
        UNROLL for (int i = 0; i < 2 * Plan::CHAIN; i++) halves[i % 2] += pairs[2 * Plan::CHAIN * chain + i];
        const u32 first = -Plan::OFFSET * halves[0], second = -Plan::OFFSET * halves[1];
        if constexpr (Plan::OFFSET) {
          plane.starts[group * CHAINS_IN_GROUP + chain] =
              HAS_NARROW_SUMS ? (first & 0xffff) | second << 16 : first + second;
        }
        total += halves[0] + halves[1];
      }
      if constexpr (Tile::HAS_MIN) plane.sums[group] = total;
    }
  }
};
