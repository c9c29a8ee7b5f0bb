// How the shared decoders look values up in their codebooks on a CPU, for each lane of a Word.

#include "words.h"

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

// Set number `index` of the word's four sets of 7 bits, with its parity as an eighth bit. The bits
// above that mean nothing. The compiler does all but the last step once for the four.
INLINE Word seven_bits_and_parity(Word sets, u32 index) {
  const Word halves = (sets & 0x3fff) | (sets << 2 & 0x3fff0000);
  const Word sevens = halves + (halves & 0x3f803f80);
  // The shift brings the next byte's low nibble along, but the lookup does not read that.
  const Word parities = look_up_nibbles<0x00808000, 0x80000080, 0x80000080, 0x00808000>(sevens ^ sevens >> 4, false);
  return (sevens | parities) >> 8 * index;
}
