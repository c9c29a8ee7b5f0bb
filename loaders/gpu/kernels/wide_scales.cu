// Q4_K in the row32-wide layout, which has its scales and mins as whole bytes in a side plane.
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
