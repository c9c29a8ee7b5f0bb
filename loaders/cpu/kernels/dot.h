// Dot products of four unsigned codes with four signed 8-bit activations, in each lane.

#include "words.h"

// VNNI and Arm's dot product add into 32 bits. Without them, a lane holds two 16-bit sums, of its
// first two products and of its last two, which must be widened before they overflow.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool HAS_NARROW_SUMS = false;
#else
constexpr bool HAS_NARROW_SUMS = true;
#endif

// Arm's instruction takes the codes as signed too.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool HAS_SIGNED_CODES = true;
#else
constexpr bool HAS_SIGNED_CODES = false;
#endif

// Adds the dot products of V vectors of codes with the same activations to `sums`.
template <int V>
INLINE void add_dots(Word (&sums)[V], const Word (&codes)[V], Word x) {
#if defined(__AVX512VNNI__)
  UNROLL for (int v = 0; v < V; v++) sums[v] = Word(_mm512_dpbusd_epi32(Native(sums[v]), Native(codes[v]), Native(x)));
#elif defined(__AVXVNNI__)
  UNROLL for (int v = 0; v < V; v++) {
    sums[v] = Word(_mm256_dpbusd_avx_epi32(Native(sums[v]), Native(codes[v]), Native(x)));
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  UNROLL for (int v = 0; v < V; v++) sums[v] = Word(vdotq_s32(Ints(sums[v]), int8x16_t(codes[v]), int8x16_t(x)));
#elif defined(__AVX2__)
  // Or the compiler regroups the additions, and runs out of registers.
  WrappingShorts products[V];
  UNROLL for (int v = 0; v < V; v++) {
    products[v] = computed_here(WrappingShorts(X86(maddubs_epi16)(Native(codes[v]), Native(x))));
  }
  UNROLL for (int v = 0; v < V; v++) sums[v] = computed_here(Word(WrappingShorts(sums[v]) + products[v]));
#else
  const WrappingShorts even = WrappingShorts(Shorts(WrappingShorts(x) << 8) >> 8);
  const WrappingShorts odd = WrappingShorts(Shorts(x) >> 8);
  UNROLL for (int v = 0; v < V; v++) {
    const WrappingShorts pairs = WrappingShorts(codes[v]);
    sums[v] = Word(WrappingShorts(sums[v]) + (pairs & 0xff) * even + (pairs >> 8) * odd);
  }
#endif
}

// Adds the four dot products of a's two halves with b's two halves to `sums`.
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool HAS_MATRIX_DOTS = true;
INLINE Ints add_matrix_dots(Ints sums, Word a, Word b) { return vmmlaq_s32(sums, int8x16_t(a), int8x16_t(b)); }
#else
constexpr bool HAS_MATRIX_DOTS = false;
Ints add_matrix_dots(Ints sums, Word a, Word b);
#endif

// Each lane's low 16 bits, twice.
INLINE Shorts in_both_halves(Ints numbers) { return Shorts(select_bytes(Word(numbers), 0x01000100)); }

// In each lane, the sum of the products of the two 16-bit halves.
INLINE Ints multiply_halves(Shorts a, Shorts b) {
#if defined(__AVX2__)
  return Ints(X86(madd_epi16)(Native(a), Native(b)));
#else
  const auto low = [](Shorts halves) INLINED { return Ints(Word(halves) << 16) >> 16; };
  return low(a) * low(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// What add_dots has summed, as 32-bit integers. Narrow sums are multiplied by `factors`.
INLINE Ints widen_sums(Word sums, Shorts factors) {
  return HAS_NARROW_SUMS ? multiply_halves(Shorts(sums), factors) : Ints(sums);
}

// How codes that stand for `code - ZERO` are multiplied without overflow.
template <class Tile, int PLANES>
struct DotPlan {
  static constexpr int BITS = Tile::BITS, ZERO = Tile::ZERO;

  // With 8-bit codes, just two products can saturate 16 bits. A coarser step prevents that, but adds
  // a tenth to the error of rounding. Beside the error of the IQ4 types' weights, that is nothing.
  // Q8_0, and several planes, are widened to 16 bits instead: the even columns, and the odd ones.
  static constexpr bool CAN_SATURATE = HAS_NARROW_SUMS && BITS == 8;
  static constexpr bool IS_WIDENED = CAN_SATURATE && (Tile::STORED_BITS >= 8 || PLANES > 1);
  static constexpr int PIECES = IS_WIDENED ? 2 : 1;
  static constexpr bool FLIPS_SIGN = HAS_SIGNED_CODES && BITS == 8;

  // Sums start at -OFFSET times the sum of the activations. They may wrap around on the way, so
  // long as their end fits.
  static constexpr int OFFSET = FLIPS_SIGN ? 0 : ZERO;

  // A 16-bit sum cannot overflow while the magnitudes of its activations add up to no more than this.
  static constexpr int MOST_MAGNITUDE = 32767 / (ZERO ? ZERO : (1 << BITS) - 1);

  // How many words are added up before the sums are widened: a power of two. Activations average
  // about a third of their largest, so there need be room only for half; rounding.h takes a coarser
  // step for the few strips that have more. What a plane leaves over is spread too evenly for that.
  static constexpr int chain() {
    const int room = PLANES == 1 ? 63 : 127;
    int words = Tile::GROUP / 4;
    while (HAS_NARROW_SUMS && !IS_WIDENED && 2 * words * room > MOST_MAGNITUDE) words /= 2;
    return words;
  }
  static constexpr int CHAIN = chain();
  static constexpr bool LIMITS_MAGNITUDES = HAS_NARROW_SUMS && !IS_WIDENED && 2 * CHAIN * 127 > MOST_MAGNITUDE;

  static INLINE Word piece(Word codes, int index) {
    if constexpr (IS_WIDENED) return index ? Word(WrappingShorts(codes) >> 8) : codes & 0x00ff00ff;
    return FLIPS_SIGN ? codes ^ 0x80808080 : codes;
  }
};
