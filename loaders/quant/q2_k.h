template <template <int> class ReaderOf>
struct Q2_K {
  using Reader = ReaderOf<84>;
  static constexpr int COLS = 256, GROUP = 16, RUN = 4, ZERO = 0, BITS = 2, MIN_BITS = 4;
  static constexpr bool HAS_MIN = true;
  Word scales_and_mins[Reader::ROWS][4], bit_pairs[2][Reader::ROWS][Reader::WORDS];
  Word factors[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<16>(0, scales_and_mins);
    UNROLL for (int i = 0; i < 2; i++) reader.template strip<RUN>(16 + 32 * i, bit_pairs[i]);
    reader.template header<4>(80, factors);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    return bit_pairs[strip / 4][row][word] >> 2 * (strip % 4) & 0x03030303;
  }

  DEVICE Real factor(int row) const { return Float16::widen(factors[row][0], 0); }

  DEVICE Word multiplier(int row, int group) const {
    return byte_of(and_or(scales_and_mins[row][group / 4], LOW_NIBBLES, 0), group % 4);
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
  DEVICE Real dmin(int row) const { return Float16::widen(factors[row][0], 1); }

  DEVICE Word four_mins(int row, int group) const {
    return scales_and_mins[row][group / 4] >> 4 & LOW_NIBBLES;
  }

  DEVICE Real minimum(int row, int group) const {
    return dmin(row) * to_real(byte_of(and_or(four_mins(row, group), ~0u, 0), group % 4));
  }
};
