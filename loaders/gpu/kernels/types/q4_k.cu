template <template <int> class ReaderOf>
struct Q4_K : KHeader<ReaderOf<144>::ROWS> {
  using Reader = ReaderOf<144>;
  static constexpr int BITS = 4;
  u32 nibbles[4][Reader::ROWS][Reader::WORDS];

  DEVICE void read(const Reader& reader) {
    reader.template header<16>(0, this->header);
    UNROLL for (int i = 0; i < 4; i++) reader.template strip<8>(16 + 32 * i, nibbles[i]);
  }

  DEVICE u32 codes(int row, int strip, int word) const {
    return nibbles[strip / 2][row][word] >> 4 * (strip % 2) & LOW_NIBBLES;
  }
};

template <>
struct Q4_K<WideReader> {
  using Reader = WideReader<132>;
  static constexpr int COLS = 256, GROUP = 32, RUN = 8, ZERO = 0, BITS = 4;
  static constexpr bool HAS_MIN = true;
  u32 factors[1][1], pairs[8], nibbles[4][1][8];

  DEVICE void read(const Reader& reader) {
    reader.header<4>(0, factors);
    reader.side(pairs);
    UNROLL for (int i = 0; i < 4; i++) reader.strip<8>(4 + 32 * i, nibbles[i]);
  }

  DEVICE u32 codes(int row, int strip, int word) const {
    return nibbles[strip / 2][row][word] >> 4 * (strip % 2) & LOW_NIBBLES;
  }

  DEVICE float scale(int row, int group) const {
    return Float16::widen(factors[row][0], 0) * byte_of(pairs[group], 0);
  }

  DEVICE float minimum(int row, int group) const {
    return Float16::widen(factors[row][0], 1) * byte_of(pairs[group], 1);
  }
};
