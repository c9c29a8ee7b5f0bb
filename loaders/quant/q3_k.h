template <template <int> class ReaderOf>
struct Q3_K {
  using Reader = ReaderOf<110>;
  static constexpr int COLS = 256, GROUP = 16, RUN = 4, ZERO = 4, BITS = 3;
  static constexpr bool HAS_MIN = false;
  Word third_bits[Reader::ROWS][Reader::WORDS], bit_pairs[2][Reader::ROWS][Reader::WORDS];
  Word scales[3][Reader::ROWS][1], d[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template strip<RUN>(0, third_bits);
    UNROLL for (int i = 0; i < 2; i++) reader.template strip<RUN>(32 + 32 * i, bit_pairs[i]);
    UNROLL for (int i = 0; i < 3; i++) reader.template header<4>(96 + 4 * i, scales[i]);
    reader.template header<2>(108, d);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word high = move_bit(third_bits[row][word], strip, 2) & 0x04040404;
    return and_or(bit_pairs[strip / 4][row][word] >> 2 * (strip % 4), 0x03030303, high);
  }

  DEVICE Real factor(int row) const { return Reader::scale_in(d, row); }

  DEVICE Ints multiplier(int row, int group) const {
    const int four = group / 4;
    const Word high = move_bit(scales[2][row][0], 2 * four, 4) & 0x30303030;
    return less_32(and_or(scales[four % 2][row][0] >> 4 * (four / 2), LOW_NIBBLES, high), group % 4);
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
