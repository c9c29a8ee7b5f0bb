// What the shared decoders (quant/decoder.h) compute with on a CPU. A Word or a Real is a vector
// with one element for each of several rows, so a decoder decodes all those rows at once.

#include "numbers.h"

#define DEVICE INLINE
#define CONSTANT_TABLE alignas(64) constexpr

INLINE Ints as_signed(Word word) { return Ints(word); }
INLINE Real to_real(Word word) { return to_real(Ints(word)); }
INLINE Real real_from_bits(Ints bits) { return Real(bits); }

// Where each lane starts in its 16 bytes, in all four bytes of the lane.
alignas(64) constexpr u32 LANE_STARTS[] = {
    0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c,
    0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c};

// Each byte of `selectors` names a byte of the word, or with its top bit set, zero.
INLINE Word select_bytes(Word word, u32 selectors) {
#if defined(__AVX2__)
  return Word(X86(shuffle_epi8)(Native(word), Native(load<Word>(LANE_STARTS) | selectors)));
#elif defined(__aarch64__)
  return Word(vqtbl1q_u8(uint8x16_t(word), uint8x16_t(load<Word>(LANE_STARTS) | selectors)));
#else
  Word selected{};
  UNROLL for (int to = 0; to < 4; to++) {
    const int from = selectors >> 8 * to & 0xff;
    if (from < 4) selected |= (word >> 8 * from & 0xff) << 8 * to;
  }
  return selected;
#endif
}

// Each nibble of `selectors` names one of the eight bytes of `low` and `high`.
INLINE Word pick_bytes(Word low, Word high, u32 selectors) {
  const u32 bytes = (selectors & 0xf) | (selectors & 0xf0) << 4 | (selectors & 0xf00) << 8 | (selectors & 0xf000) << 12;
  const u32 is_high = (bytes & 0x04040404) << 5;
  const Word from_low = select_bytes(low, (bytes & 0x03030303) | is_high);
  return is_high ? from_low | select_bytes(high, (bytes & 0x03030303) | (is_high ^ 0x80808080)) : from_low;
}

INLINE Word byte_of(Word word, int index) {
  return index == 0 ? word & 0xff : index == 3 ? word >> 24 : select_bytes(word, 0x80808000 | index);
}

INLINE Ints signed_byte(Word word, int index) { return Ints(word << (24 - 8 * index)) >> 24; }

using Bytes = Vector<u8, 4 * LANES>;
using Shorts = Vector<short, 2 * LANES>;
using WrappingShorts = Vector<u16, 2 * LANES>;

// Bit i of the nibble that starts at bit `first` becomes bit `to` of byte i. `to` is at most 4.
INLINE Word spread_nibble(Word word, u32 first, int to) {
  const Word in_high_nibbles = first % 8 ? word : word << 4;
  const Word bits = select_bytes(in_high_nibbles, first / 8 * 0x01010101) & 0x80402010;
  return Word(min(Bytes(bits), Bytes(splat(0x01010101u << to))));
}

template <class WordOrScalar>
INLINE Word and_or(Word a, u32 mask, WordOrScalar b) { return (a & mask) | b; }

// A vector of 16-byte pieces: as many of piece(0) to piece(3) as fit.
template <class Piece>
INLINE Word join_pieces(const Piece& piece) {
#if defined(__AVX512BW__)
  const __m512i half = _mm512_inserti32x4(_mm512_castsi128_si512(__m128i(piece(0))), __m128i(piece(1)), 1);
  return Word(_mm512_inserti32x4(_mm512_inserti32x4(half, __m128i(piece(2)), 2), __m128i(piece(3)), 3));
#elif defined(__AVX2__)
  return Word(_mm256_inserti128_si256(_mm256_castsi128_si256(__m128i(piece(0))), __m128i(piece(1)), 1));
#else
  return Word(piece(0));
#endif
}

// Shuffles within each 16 bytes of two vectors, which every instruction set does in one step.
template <int A, int B, int C, int D>
constexpr int within_fours(int lane) {
  constexpr int SOURCES[] = {A, B, C, D};
  return lane / 4 * 4 + SOURCES[lane % 4] % 4 + SOURCES[lane % 4] / 4 * LANES;
}

INLINE Word every_other(Word a, Word b, int odd) {
  return odd ? shuffle<within_fours<1, 3, 5, 7>>(a, b) : shuffle<within_fours<0, 2, 4, 6>>(a, b);
}

// Four bytes of ZERO plus a size, or of ZERO minus it where its bit in one half of the byte `signs` is set.
template <u8 ZERO>
INLINE Word signed_codes_of(Word sizes, Word signs, int half) {
  const Bytes bits = Bytes(splat(0x08040201u << 4 * half));
  const Bytes chosen = Bytes(select_bytes(signs, 0)) & bits;
#if defined(__AVX2__) && !defined(__AVX512BW__)
  const Bytes negative_if_set = chosen + Bytes(splat(half ? 0x01406070u : 0x787c7e7fu));
  return Word(ZERO + Bytes(_mm256_sign_epi8(Native(sizes), Native(negative_if_set))));
#else
  return Word(chosen != 0 ? ZERO - Bytes(sizes) : ZERO + Bytes(sizes));
#endif
}
