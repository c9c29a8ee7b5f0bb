// The types and operations that the shared decoders (quant/decoder.h) use on a GPU, where a value
// is one thread's register.

using Word = u32;
using Ints = int;
using Real = float;

DEVICE Real to_real(Word word) { return word; }
DEVICE Real to_real(Ints number) { return number; }
DEVICE Ints as_signed(Word word) { return word; }
DEVICE Real real_from_bits(int bits) { return __int_as_float(bits); }
DEVICE Ints signed_byte(Word word, int index) { return static_cast<signed char>(byte_of(word, index)); }

// Set number `index` of the word's sets of 7 bits, with its parity as an eighth bit. The bits above
// that mean nothing.
DEVICE Word seven_bits_and_parity(Word sets, u32 index) {
  const Word seven = sets >> 7 * index & 0x7f;
  return seven | __popc(seven) << 7;
}

// Bit i of the nibble that starts at bit `first` becomes bit `to` of byte i.
DEVICE Word spread_nibble(Word word, u32 first, int to) {
  return (word >> first & 15) * (0x00204081 << to) & 0x01010101 << to;
}

// Each nibble of `selectors` selects one of the eight bytes of `low` and `high`.
DEVICE Word pick_bytes(Word low, Word high, u32 selectors) { return __byte_perm(low, high, selectors); }

DEVICE Word table_word(const signed char* table, Word index) {
  return __ldg(reinterpret_cast<const u32*>(table) + index);
}

// A codebook whose entries have COLS values, 4 or 8.
template <const auto& VALUES, int COLS>
struct Grid {
  // Gives an entry of 4, or one half of an entry of 8. `index_of(entry)` is the index of one of a
  // strip's entries.
  template <int RUN, class IndexOf>
  static DEVICE Word look_up(const IndexOf& index_of, u32 entry, int half) {
    if constexpr (COLS == 4) {
      return table_word(VALUES, index_of(entry));
    } else if constexpr (RUN == 4) {
      // The entry's other half is another thread's.
      return table_word(VALUES, 2 * index_of(entry) + half);
    } else {
      const uint2 both = __ldg(reinterpret_cast<const uint2*>(VALUES) + index_of(entry));
      return half ? both.y : both.x;
    }
  }
};

// Four bytes of ZERO plus a size, or of ZERO minus it where its bit in one half of the byte `signs` is
// set. ZERO is a power of two.
template <u32 ZERO>
DEVICE Word signed_codes_of(Word sizes, Word signs, u32 half) {
  const Word minus = spread_nibble(signs, 4 * half, 0);
  return ((sizes | ZERO * 0x01010101) ^ minus * (2 * ZERO - 1)) + minus;
}

// Looks up the low nibbles of four bytes, or the high ones, in a table of 16 bytes. Both come from
// the same two lookups, which the compiler then does once.
template <u32 FROM_0, u32 FROM_4, u32 FROM_8, u32 FROM_12>
DEVICE Word look_up_nibbles(Word nibbles, bool high) {
  const u32 within = nibbles & 0x77777777, which = and_or(nibbles >> 1, 0x44444444, 0x32103210);
  u32 codes[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const u32 lower = permute(FROM_0, FROM_4, within >> 16 * i);
    codes[i] = permute(lower, permute(FROM_8, FROM_12, within >> 16 * i), which >> 16 * i);
  }
  return __byte_perm(codes[0], codes[1], high ? 0x7531 : 0x6420);
}
