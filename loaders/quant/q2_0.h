// 64 weights of -d, 0, d or 2d. A byte has four, and its lowest two bits are its first column.
template <template <int> class ReaderOf>
struct Q2_0 {
  using Reader = ReaderOf<18>;
  static constexpr int COLS = 64, GROUP = 32, RUN = 8, ZERO = 1, BITS = 2;
  static constexpr bool HAS_MIN = false;
  // A lane's 8 columns of a strip are two bytes.
  Word d[Reader::ROWS][1], bit_pairs[2][Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<2>(0, d);
    UNROLL for (int i = 0; i < 2; i++) reader.template header<2>(2 + 8 * i + reader.lane % 4 * 2, bit_pairs[i]);
  }

  // Spreads a byte out in two steps: its nibbles to the word's halves, and then its pairs to bytes.
  DEVICE Word codes(int row, int strip, int word) const {
    const Word four = bit_pairs[strip][row][0] >> 8 * word & 0xff;
    const Word halves = four | four << 12;
    return (halves | halves << 6) & 0x03030303;
  }

  DEVICE Real factor(int row) const { return Reader::scale_in(d, row); }
  DEVICE Word multiplier(int, int) const { return Word{} + 1; }
  DEVICE Real scale(int row, int) const { return factor(row); }
};
