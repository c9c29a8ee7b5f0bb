template <template <int> class ReaderOf>
struct Q4_0 {
  using Reader = ReaderOf<18>;
  static constexpr int COLS = 32, GROUP = 32, RUN = 4, ZERO = 8, BITS = 4;
  static constexpr bool HAS_MIN = false;
  Word d[Reader::ROWS][1], nibbles[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<2>(0, d);
    reader.half_strip(2, nibbles);
  }

  DEVICE Word codes(int row, int, int word) const {
    return nibbles[row][0] >> 4 * word & LOW_NIBBLES;
  }

  DEVICE Real scale(int row, int) const { return Reader::scale_in(d, row); }
};
