// What the shared decoders (quant/decoder.h) compute with on a CPU. A Word or a Real is a vector
// with one element for each of several rows, so a decoder decodes all those rows at once.

#include "numbers.h"

#define DEVICE INLINE
#define CONSTANT_TABLE alignas(64) constexpr

INLINE Ints as_signed(Word word) { return Ints(word); }
INLINE Real to_real(Word word) { return to_real(Ints(word)); }
INLINE Real real_from_bits(Ints bits) { return Real(bits); }

// Where each lane starts in its 16 bytes, in all four bytes of the lane.
alignas(64) constexpr u32 LANE_STARTS[] = {0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c,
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

INLINE Real signed_byte(Word word, int index) { return to_real(Ints(word << (24 - 8 * index)) >> 24); }

template <class WordOrScalar>
INLINE Word and_or(Word a, u32 mask, WordOrScalar b) { return (a & mask) | b; }

// Bit 0 of the result says whether an odd number of the low 8 bits is set.
INLINE Word parity(Word word) {
  word ^= word >> 4;
  word ^= word >> 2;
  return word ^ word >> 1;
}

INLINE Word table_word(const i8* table, Word index) {
#if defined(__AVX512BW__)
  return Word(_mm512_i32gather_epi32(Native(index), table, 4));
#elif defined(__AVX2__)
  return Word(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), Native(index), 4));
#else
  Word words{};
  UNROLL for (int lane = 0; lane < LANES; lane++) words[lane] = load<u32>(table + 4 * index[lane]);
  return words;
#endif
}

// One half of an entry of a table of 8-byte entries.
INLINE Word table_half(const i8* table, Word index, int half) { return table_word(table + 4 * half, 2 * index); }

// Looks up the low nibbles of four bytes, or the high ones, in a table of 16 bytes.
template <u32... FOURS>
INLINE Word look_up_nibbles(Word nibbles, bool high) {
  constexpr u32 FOUR[] = {FOURS...};
  const Word index = nibbles >> 4 * high & 0x0f0f0f0f;
  Word table{};
  UNROLL for (int lane = 0; lane < LANES; lane++) table[lane] = FOUR[lane % 4];
#if defined(__AVX2__)
  return Word(X86(shuffle_epi8)(Native(table), Native(index)));
#elif defined(__aarch64__)
  return Word(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
#else
  Vector<u8, 16> bytes = Vector<u8, 16>(index);
  for (int i = 0; i < 16; i++) bytes[i] = Vector<u8, 16>(table)[bytes[i]];
  return Word(bytes);
#endif
}
