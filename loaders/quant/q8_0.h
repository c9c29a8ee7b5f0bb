template <template <int> class ReaderOf>
struct Q8_0 {
  using Reader = ReaderOf<34>;
  static constexpr int COLS = 32, GROUP = 32, RUN = 8, ZERO = 128, BITS = 8;
  static constexpr bool HAS_MIN = false;
  Word d[Reader::ROWS][1], bytes[Reader::ROWS][Reader::WORDS];

  DEVICE void read(const Reader& reader) {
    reader.template header<2>(0, d);
    reader.template strip<RUN>(2, bytes);
  }

  // Flipping the sign bit of a two's complement byte adds 128.
  DEVICE Word codes(int row, int, int word) const { return bytes[row][word] ^ 0x80808080; }

  DEVICE Real scale(int row, int) const { return Reader::scale_in(d, row); }
};
