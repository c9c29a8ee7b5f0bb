// What the shared decoders (quant/decoder.h) compute with on a CPU. A Word or a Real is a vector
// with one element for each of several rows, so a decoder decodes all those rows at once.

#include "numbers.h"

#define DEVICE INLINE
#define CONSTANT_TABLE alignas(64) constexpr

INLINE Ints as_signed(Word word) { return Ints(word); }
INLINE Real to_real(Word word) { return to_real(Ints(word)); }
INLINE Real real_from_bits(Ints bits) { return Real(bits); }
INLINE Word byte_of(Word word, int index) { return word >> 8 * index & 0xff; }
INLINE Real signed_byte(Word word, int index) { return to_real(Ints(word << (24 - 8 * index)) >> 24); }

template <class WordOrScalar>
INLINE Word and_or(Word a, u32 mask, WordOrScalar b) { return (a & mask) | b; }

// Bit 0 of the result says whether an odd number of the low 8 bits is set.
INLINE Word parity(Word word) {
  word ^= word >> 4;
  word ^= word >> 2;
  return word ^ word >> 1;
}

// Each nibble of `selectors` names one of the eight bytes of `low` and `high`.
INLINE Word pick_bytes(Word low, Word high, u32 selectors) {
  Word picked{};
  UNROLL for (int to = 0; to < 4; to++) {
    const int from = selectors >> 4 * to & 7, shift = 8 * (to - from % 4);
    const Word source = from < 4 ? low : high;
    picked |= (shift < 0 ? source >> -shift : source << shift) & 0xffu << 8 * to;
  }
  return picked;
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
