// 128 weights of d or -d. A set bit means d, and a byte's lowest bit is its first column.
template <template <int> class ReaderOf>
struct Q1_0 {
  using Reader = ReaderOf<18>;
  static constexpr int COLS = 128, GROUP = 32, RUN = 8, ZERO = 1, BITS = 2;
  static constexpr bool HAS_MIN = false;
  Word d[Reader::ROWS][1], signs[Reader::ROWS];

  // A lane's 8 columns of a strip are one byte. Its four bytes share a word, to save registers.
  DEVICE void read(const Reader& reader) {
    Word bytes[4][Reader::ROWS][1];
    reader.template header<2>(0, d);
    UNROLL for (int i = 0; i < 4; i++) reader.template header<1>(2 + 4 * i + reader.lane % 4, bytes[i]);
    UNROLL for (int r = 0; r < Reader::ROWS; r++) {
      signs[r] = bytes[0][r][0] | bytes[1][r][0] << 8 | bytes[2][r][0] << 16 | bytes[3][r][0] << 24;
    }
  }

  // A code is 0 or 2.
  DEVICE Word codes(int row, int strip, int word) const {
    return spread_nibble(signs[row], 8 * strip + 4 * word, 1);
  }

  DEVICE Real factor(int row) const { return Reader::scale_in(d, row); }
  DEVICE Word multiplier(int, int) const { return Word{} + 1; }
  DEVICE Real scale(int row, int) const { return factor(row); }
};
