#include "nibble_codebook.h"

template <template <int> class ReaderOf>
struct IQ4_XS : NibbleCodebook<IQ4_NL_CODEBOOK, 128> {
  using Reader = ReaderOf<136>;
  static constexpr int COLS = 256, GROUP = 32;
  Word d_and_high_bits[Reader::ROWS][1], low_bits[Reader::ROWS][1], nibbles[8][Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<4>(0, d_and_high_bits);
    reader.template header<4>(4, low_bits);
    UNROLL for (int i = 0; i < 8; i++) reader.half_strip(8 + 16 * i, nibbles[i]);
  }

  DEVICE Word codes(int row, int strip, int word) const { return look_up(nibbles[strip][row][0], word); }
  DEVICE Real factor(int row) const { return Float16::widen(d_and_high_bits[row][0], 0); }

  // Unpacks the 6-bit scales of the four even groups at once, or of the four odd ones.
  DEVICE Ints multiplier(int row, int group) const {
    const Word bytes = pick_bytes(d_and_high_bits[row][0] >> 2 * (group % 2), Word{}, 0x3322);
    const Word high = and_or(bytes << 4, 0x00300030, bytes & 0x30003000);
    return less_32(and_or(low_bits[row][0] >> 4 * (group % 2), LOW_NIBBLES, high), group / 2);
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
