// Dot products of four unsigned codes with four signed 8-bit activations, in each lane.

#include "vectors.h"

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

INLINE Word add_dot(Word sums, Word codes, Word x) {
#if defined(__AVX512VNNI__)
  return Word(_mm512_dpbusd_epi32(Native(sums), Native(codes), Native(x)));
#elif defined(__AVXVNNI__)
  return Word(_mm256_dpbusd_avx_epi32(Native(sums), Native(codes), Native(x)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Word(vdotq_s32(Ints(sums), int8x16_t(codes), int8x16_t(x)));
#elif defined(__AVX2__)
  WrappingShorts total = WrappingShorts(sums) + WrappingShorts(X86(maddubs_epi16)(Native(codes), Native(x)));
  asm("" : "+v"(total));  // Or the compiler regroups the additions, and runs out of registers.
  return Word(total);
#else
  const WrappingShorts even = WrappingShorts(Shorts(WrappingShorts(x) << 8) >> 8), odd = WrappingShorts(Shorts(x) >> 8);
  return Word(WrappingShorts(sums) + (WrappingShorts(codes) & 0xff) * even + (WrappingShorts(codes) >> 8) * odd);
#endif
}

// What add_dot has summed, as 32-bit integers, times `factor`.
INLINE Ints widen_sums(Word sums, short factor) {
  if constexpr (!HAS_NARROW_SUMS) return Ints(sums) * int(factor);
#if defined(__AVX2__)
  return Ints(X86(madd_epi16)(Native(sums), Native(factor - Shorts{})));
#else
  return ((Ints(sums << 16) >> 16) + (Ints(sums) >> 16)) * int(factor);
#endif
}

// How codes that stand for `code - ZERO` go through add_dot without overflow.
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
