// How the shared decoders look values up in their codebooks on a CPU, for each lane of a Word.

#include "words.h"

// The tables are read an entry at a time. A gather instruction is slower than that on AMD's CPUs,
// and on many of Intel's.
template <class IndexOf>
INLINE Word table_words(const i8* table, const IndexOf& index_of_lane) {
  return join_pieces([&](int piece) INLINED {
    Vector<u32, 4> words{load<u32>(table + 4ll * index_of_lane(4 * piece))};
    UNROLL for (int i = 1; i < 4; i++) {
#if defined(__AVX2__)
      asm("" : "+v"(words));  // Or the compiler loads into more registers, and shuffles them.
#endif
      words[i] = load<u32>(table + 4ll * index_of_lane(4 * piece + i));
    }
    return words;
  });
}

// One instruction moves two lanes to an ordinary register.
INLINE i64 lane_of(Word word, int lane) {
  return u32(Vector<unsigned long long, LANES / 2>(word)[lane / 2] >> lane % 2 * 32);
}

INLINE Word table_word(const i8* table, Word index) {
  return table_words(table, [&](int lane) INLINED { return lane_of(index, lane); });
}

// One half of an entry of a table of 8-byte entries. The compiler reads each entry once for both.
INLINE Word table_half(const i8* table, Word index, int half) {
  const auto entries = [&](int second) INLINED {
    return join_pieces([&](int piece) INLINED {
      const int lane = 4 * piece + 2 * second;
      const auto entry_of = [&](int own) INLINED { return load<i64>(table + 8 * lane_of(index, own)); };
      return Vector<i64, 2>{entry_of(lane), entry_of(lane + 1)};
    });
  };
  return every_other(entries(0), entries(1), half);
}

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
