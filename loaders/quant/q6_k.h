template <template <int> class ReaderOf>
struct Q6_K {
  using Reader = ReaderOf<210>;
  static constexpr int COLS = 256, GROUP = 16, RUN = 4, ZERO = 32, BITS = 6;
  static constexpr bool HAS_MIN = false;
  Word nibbles[4][Reader::ROWS][Reader::WORDS], high_bits[2][Reader::ROWS][Reader::WORDS];
  Word scales[Reader::ROWS][4], d[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    UNROLL for (int i = 0; i < 4; i++) reader.template strip<RUN>(32 * i, nibbles[i]);
    UNROLL for (int i = 0; i < 2; i++) reader.template strip<RUN>(128 + 32 * i, high_bits[i]);
    reader.template header<16>(192, scales);
    reader.template header<2>(208, d);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const int half = strip / 4, quarter = strip % 4;
    const Word low = nibbles[2 * half + quarter % 2][row][word] >> 4 * (quarter / 2);
    const Word high = move_bit(high_bits[half][row][word], 2 * quarter, 4) & 0x30303030;
    return and_or(low, LOW_NIBBLES, high);
  }

  DEVICE Real factor(int row) const { return Reader::scale_in(d, row); }

  DEVICE Ints multiplier(int row, int group) const {
    return signed_byte(scales[row][group / 4], group % 4);
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
