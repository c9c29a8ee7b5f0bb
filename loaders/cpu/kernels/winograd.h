// Winograd's inner product, which needs one multiplication for two columns. For codes a and b, and
// their activations x and y:
//
//   a x + b y = (a + y) (b + x) - a b - x y
//
// The term a b is summed once for all tokens, and x y once for all rows. All of it is in integers, so
// the result is the plain dot product's, bit for bit.
//
// That pays with AMD's AVX-512, where two of the four vector pipes can add but not multiply. To keep
// all four busy, six of a strip's eight words are paired: words 0, 1 and 2 with 4, 5 and 6.

#include "dot.h"

#if defined(__AVX512VNNI__) && defined(AMD_CPU)
constexpr bool HAS_SPARE_ADDERS = true;
#else
constexpr bool HAS_SPARE_ADDERS = false;
#endif

template <class Tile, int PLANES>
struct Winograd {
  // The codes of a codebook, which count as 7 bits, lie on both sides of ZERO.
  static constexpr int MOST_CODE = Tile::BITS == 7 ? 2 * Tile::ZERO - 1 : (1 << Tile::BITS) - 1;
  // Larger codes would leave the activations too few values, and groups of 16 columns gain nothing.
  static constexpr bool IS_USED = HAS_SPARE_ADDERS && PLANES == 1 && Tile::GROUP == 32 && MOST_CODE < 64;
  static constexpr int PAIRS = 3;

  // A code plus an activation must fit a byte, so paired activations lie in [-BELOW, ABOVE]. A strip's
  // values seldom reach as far on both sides of zero, so the range is uneven, and the step's sign turns
  // the longer side upwards.
  static constexpr int ABOVE = min((255 - MOST_CODE) * 9 / 16, 127), BELOW = 255 - MOST_CODE - ABOVE;
  // Added to a and to b, these make a + y an unsigned byte and b + x a signed one.
  static constexpr int A_OFFSET = BELOW, B_OFFSET = BELOW - 128;

  // One value for the lanes of paired columns, and one for the others, in either half of a strip.
  static INLINE Real if_paired(float paired, float unpaired) {
    Real values = splat(unpaired);
    UNROLL for (int lane = 0; lane < 4 * PAIRS; lane++) values[lane] = paired;
    return values;
  }

  // The finest step that keeps a strip's activations in range. It may be negative.
  static INLINE float step_for(const Real (&halves)[2], float least) {
    const Real highs = max(halves[0], halves[1]);
    const Real lows = min(halves[0], halves[1]);
    const Real above = if_paired(1.f / ABOVE, 1.f / 127);
    const Real below = if_paired(1.f / BELOW, 1.f / 127);
    const float positive = max_of_lanes(max(highs * above, lows * -below));
    const float negative = max_of_lanes(max(highs * below, lows * -above));
    // The sign is set without a branch, which could not be predicted.
    return __builtin_copysignf(max(min(positive, negative), least), negative - positive);
  }

  // The sum of x y, and of what the offsets add with them. Floats hold it exactly.
  static INLINE int token_term(const Ints (&halves)[2]) {
    const Real x = to_real(halves[0]);
    const Real y = to_real(halves[1]);
    const Real terms = multiply_add(x, y + float(A_OFFSET), y * float(B_OFFSET));
    return sum_of_lanes(terms * if_paired(1, 0));
  }

  // Adds the offsets to a strip's codes, and gives minus the sum of a b.
  static INLINE Word offset_codes(Word (&words)[8]) {
    Word sum[1] = {};
    UNROLL for (int pair = 0; pair < PAIRS; pair++) {
      words[pair] = Word(Bytes(words[pair]) + u8(A_OFFSET));
      words[pair + 4] = Word(Bytes(words[pair + 4]) + u8(B_OFFSET));
      add_dots(sum, {words[pair]}, words[pair + 4]);
    }
    return -sum[0];
  }

  static INLINE void add_pair(Word& sum, Word a, Word b, Word x, Word y) {
    Word sums[] = {sum};
    add_dots(sums, {Word(Bytes(a) + Bytes(y))}, Word(Bytes(b) + Bytes(x)));
    sum = computed_here(sums[0]);
  }
};
