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

using Shorts = Vector<short, 2 * LANES>;
using WrappingShorts = Vector<u16, 2 * LANES>;

// Adds the dot products of V vectors of codes with the same activations to `sums`.
template <int V>
INLINE void add_dots(Word (&sums)[V], const Word (&codes)[V], Word x) {
#if defined(__AVX512VNNI__)
  UNROLL for (int v = 0; v < V; v++) sums[v] = Word(_mm512_dpbusd_epi32(Native(sums[v]), Native(codes[v]), Native(x)));
#elif defined(__AVXVNNI__)
  UNROLL for (int v = 0; v < V; v++) sums[v] = Word(_mm256_dpbusd_avx_epi32(Native(sums[v]), Native(codes[v]), Native(x)));
#elif defined(__ARM_FEATURE_DOTPROD)
  UNROLL for (int v = 0; v < V; v++) sums[v] = Word(vdotq_s32(Ints(sums[v]), int8x16_t(codes[v]), int8x16_t(x)));
#elif defined(__AVX2__)
  // Or the compiler regroups the additions, and runs out of registers.
  WrappingShorts products[V];
  UNROLL for (int v = 0; v < V; v++) products[v] = computed_here(WrappingShorts(X86(maddubs_epi16)(Native(codes[v]), Native(x))));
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

// Each lane's low 16 bits, twice.
INLINE Shorts in_both_halves(Ints numbers) { return Shorts(select_bytes(Word(numbers), 0x01000100)); }

// What add_dots has summed, as 32-bit integers. Narrow sums are multiplied by `factors`.
INLINE Ints widen_sums(Word sums, Shorts factors) {
  if constexpr (!HAS_NARROW_SUMS) return Ints(sums);
#if defined(__AVX2__)
  return Ints(X86(madd_epi16)(Native(sums), Native(factors)));
#else
  return ((Ints(sums << 16) >> 16) + (Ints(sums) >> 16)) * (Ints(factors) >> 16);
#endif
}

// How codes that stand for `code - ZERO` go through add_dots without overflow.
template <int BITS, int ZERO, int GROUP>
struct DotPlan {
  // Two products of 8-bit codes can overflow 16 bits, so their nibbles are multiplied apart.
  static constexpr int PIECES = HAS_NARROW_SUMS && BITS == 8 ? 2 : 1;
  static constexpr bool FLIPS_SIGN = HAS_SIGNED_CODES && BITS == 8;

  // The first piece's sums start at -OFFSET times the sum of the activations. They may wrap around
  // on the way, so long as their end fits.
  static constexpr int OFFSET = PIECES == 2 ? ZERO / 16 : FLIPS_SIGN ? 0 : ZERO;

  // How many words are added up before the sums are widened: a power of two.
  static constexpr int chain() {
    const int largest = PIECES == 2 ? 15 : ZERO ? ZERO : (1 << BITS) - 1;
    int words = GROUP / 4;
    while (HAS_NARROW_SUMS && words * 2 * largest * 127 > 32767) words /= 2;
    return words;
  }
  static constexpr int CHAIN = chain();

  static INLINE Word piece(Word codes, int index) {
    if constexpr (PIECES == 2) return (index ? codes : codes >> 4) & 0x0f0f0f0f;
    return FLIPS_SIGN ? codes ^ 0x80808080 : codes;
  }

  static INLINE short weight_of_piece(int index) { return PIECES == 2 && index == 0 ? 16 : 1; }
};
