// The decoder for an unquantized 16-bit matrix, which treats 32 columns as a block.
template <class NumberType>
struct PlainNumbers {
  using Number = NumberType;
  using Reader = RawReader<64>;
  static constexpr int COLS = 32, RUN = 8, ZERO = 0, BITS = 16;
  static constexpr bool HAS_MIN = false;
  u32 pairs[Reader::ROWS][4];

  DEVICE void read(const Reader& reader) { reader.header<16>(reader.lane % 4 * 16, pairs); }
};
