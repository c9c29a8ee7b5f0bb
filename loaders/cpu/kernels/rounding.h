// Rounds a token's activations to 8-bit integers, with one step size for each strip of 32 columns.
//
// A plane is one such rounding. With several, each rounds what those before it left over, and so
// adds 8 bits: one plane gives `int8`, and three are as precise as float32.

#include "numbers.h"
#include "winograd.h"

template <class Tile, int PLANES>
struct Rounded {
  using Plan = DotPlan<Tile, PLANES>;
  using Pairs = Winograd<Tile, PLANES>;
  static constexpr int CHAINS = 8 / Plan::CHAIN, GROUPS = 32 / Tile::GROUP;

  // One plane of one strip.
  struct Plane {
    // Widened, they are the even columns and then the odd ones, with two bytes for each.
    i8 values[32 * Plan::PIECES];
    float step;
    // The value that each chain of dot products starts from, and minus the sum of each group's activations.
    u32 starts[Plan::OFFSET ? CHAINS : 0];
    float negated_sums[Tile::HAS_MIN ? GROUPS : 0];
    // What Winograd's inner product starts from instead.
    u32 paired_start[Pairs::IS_USED];
  };

  // An outlier makes its strip's step too coarse for the other columns, which shows if its own
  // weights are zero. With several planes, its block is listed again, with what they left over.
  static constexpr int MOST_LISTINGS = PLANES > 1 ? 4 : 1;

  struct Block {
    Plane planes[Tile::STRIPS][PLANES];
    // Which block of the row it is, unless each is listed once.
    int index[MOST_LISTINGS > 1];
  };

  // The activations are divided by `unit`, a power of two, so that no step is subnormal.
  float unit;
  int count;
  Block blocks[0];

  static INLINE const Rounded& in(const u8* prepared) { return *reinterpret_cast<const Rounded*>(prepared); }

  static i64 prepared_bytes(i64 cols) { return sizeof(Rounded) + MOST_LISTINGS * cols / Tile::COLS * sizeof(Block); }

  static void prepare(const float* x, i64 cols, u8* prepared) {
    Rounded& token = *reinterpret_cast<Rounded*>(prepared);
    const float largest = largest_magnitude(x, cols);
    const u32 exponent = min(max(load<u32>(&largest) >> 23, 1u), 253u);
    // A unit of NaN reaches all the token's results, whatever is rounded below.
    token.unit = largest < INFINITE ? power_of_two(exponent) : __builtin_nanf("");
    const float shrink = power_of_two(254 - exponent);
    const float outlier = PLANES > 1 ? 128 * (typical_of(x, cols) * shrink) : 0;
    int count = 0;
    for (int index = 0; index < cols / Tile::COLS; index++) {
      Real left[Tile::STRIPS][32 / LANES];
      for (int i = 0; i < Tile::COLS / LANES; i++) {
        left[i / (32 / LANES)][i % (32 / LANES)] = load<Real>(x + i64(index) * Tile::COLS + i * LANES) * shrink;
      }
      for (int listing = 0; listing < MOST_LISTINGS; listing++) {
        Block& block = token.blocks[count++];
        if constexpr (MOST_LISTINGS > 1) block.index[0] = index;
        float most = 0;
        // Each loop is one long chain of dependent instructions. Apart, more strips overlap.
        float steps[Tile::STRIPS];
        NO_UNROLL for (int strip = 0; strip < Tile::STRIPS; strip++) {
          const float largest_here = largest_in(left[strip]);
          steps[strip] = step_for(left[strip], largest_here);
          most = max(largest_here, most);
        }
        NO_UNROLL for (int strip = 0; strip < Tile::STRIPS; strip++) {
          round_strip(left[strip], steps[strip], block.planes[strip]);
        }
        if (!(most > outlier)) break;
      }
    }
    token.count = count;
  }

  // About the geometric mean of the magnitudes that are not zero, which outliers hardly move.
  static INLINE float typical_of(const float* x, i64 count) {
    u32 exponents = 0;
    u32 nonzero = 0;
    for (i64 i = 0; i < count; i++) {
      const u32 size = load<u32>(x + i) & 0x7fffffff;
      exponents += size >> 23;
      nonzero += size != 0;
    }
    const u32 bits = nonzero ? (i64(exponents) << 23) / nonzero : 0x7f800000;
    return load<float>(&bits);
  }

  // Among a strip's 16-bit sums, each of which takes two columns of each word of a chain.
  static INLINE float largest_sum_of_magnitudes(const Real (&values)[32 / LANES]) {
    const auto magnitudes = [](Four four) INLINED { return Four(Vector<u32, 4>(four) & 0x7fffffff); };
    const auto pair_sums = [](Four four) INLINED { return four + Four{four[1], four[0], four[3], four[2]}; };
    Four largest{};
    UNROLL for (int chain = 0; chain < CHAINS; chain++) {
      Four sums{};
      UNROLL for (int word = chain * Plan::CHAIN; word < (chain + 1) * Plan::CHAIN; word++) {
        const Four four = load<Four>(reinterpret_cast<const Four*>(values) + word);
        sums += magnitudes(four);
        // Two products saturate before ZERO is subtracted, and so with codes that are twice as large.
        if constexpr (Plan::CAN_SATURATE) largest = max(2 * magnitudes(pair_sums(four)), largest);
      }
      largest = max(pair_sums(sums), largest);
    }
    return max(largest[0], largest[2]);
  }

  // A strip's largest magnitude counts as at least this, since one of zeros needs a step too.
  static constexpr float TINY = 0x1p-80f;

  static INLINE float largest_in(const Real (&strip)[32 / LANES]) {
    Real sizes = splat(TINY);
    UNROLL for (const Real& values : strip) sizes = max(Real(Word(values) & 0x7fffffff), sizes);
    return max_of_lanes(sizes);
  }

  // `most` is the strip's largest magnitude.
  static INLINE float step_for(const Real (&strip)[32 / LANES], float most) {
    if constexpr (Pairs::IS_USED) return Pairs::step_for(strip, TINY / 127);
    if constexpr (Plan::LIMITS_MAGNITUDES) {
      // Rounding adds up to a half to each magnitude.
      const float room = (Plan::MOST_MAGNITUDE - Plan::CHAIN - 1) * most;
      const float needed = largest_sum_of_magnitudes(strip);
      if (needed * 127 > room) return most / int(room / needed);
    }
    return most * (1 / 127.f);
  }

  // Leaves in `left` what the planes do not hold.
  static INLINE void round_strip(Real (&left)[32 / LANES], float step, Plane (&planes)[PLANES]) {
    UNROLL for (Plane& plane : planes) {
      const Real inverse = splat(1 / step);
      Ints whole[32 / LANES];
      UNROLL for (int i = 0; i < 32 / LANES; i++) {
        const Real shifted = multiply_add(left[i], inverse, splat(ROUNDER));
        whole[i] = Ints(shifted) - Ints(splat(ROUNDER));
        if constexpr (PLANES > 1) left[i] = multiply_add(ROUNDER - shifted, splat(step), left[i]);
      }
      store_as_bytes(plane.values, whole);
      plane.step = step;
      if constexpr (Plan::OFFSET || Tile::HAS_MIN) add_up(plane);
      if constexpr (Pairs::IS_USED) {
        plane.paired_start[0] = -Pairs::token_term(whole);
        if constexpr (Plan::OFFSET) plane.paired_start[0] += plane.starts[0];
      }
      if constexpr (Plan::IS_WIDENED) widen(plane);
      step *= 1 / 254.f;
    }
  }

  static INLINE void widen(Plane& plane) {
    using Halves = Vector<short, 16>;
    Halves both;
    __builtin_memcpy(&both, plane.values, 32);
    const Halves pieces[] = {Halves(Vector<u16, 16>(both) << 8) >> 8, both >> 8};
    __builtin_memcpy(plane.values, pieces, sizeof pieces);
  }

  static INLINE void add_up(Plane& plane) {
    // A word is two 16-bit halves, and each gets the sum of its two values.
    using Halves = Vector<short, 8>;
    using Words = Vector<int, 4>;
    Halves sums[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const Halves both = load<Halves>(plane.values + 16 * i);
      sums[i] = (Halves(Vector<u16, 8>(both) << 8) >> 8) + (both >> 8);
    }
    // Each word of a chain gets the sums of the whole chain.
    if constexpr (Plan::CHAIN == 8) sums[0] = sums[1] = sums[0] + sums[1];
    UNROLL for (Halves& own : sums) {
      if constexpr (Plan::CHAIN >= 2) own += Halves(Words{Words(own)[1], Words(own)[0], Words(own)[3], Words(own)[2]});
      if constexpr (Plan::CHAIN >= 4) own += Halves(Words{Words(own)[2], Words(own)[3], Words(own)[0], Words(own)[1]});
    }
    int totals[GROUPS] = {};
    UNROLL for (int chain = 0; chain < CHAINS; chain++) {
      const int word = chain * Plan::CHAIN;
      const int halves = Words(sums[word / 4])[word % 4];
      const int total = short(halves) + (halves >> 16);
      if constexpr (Plan::OFFSET) {
        const u32 narrow_starts = Words(sums[word / 4] * short(-Plan::OFFSET))[word % 4];
        plane.starts[chain] = HAS_NARROW_SUMS && !Plan::IS_WIDENED ? narrow_starts : -Plan::OFFSET * total;
      }
      totals[chain * GROUPS / CHAINS] += total;
    }
    if constexpr (Tile::HAS_MIN) {
      UNROLL for (int group = 0; group < GROUPS; group++) plane.negated_sums[group] = -totals[group] * plane.step;
    }
  }
};
