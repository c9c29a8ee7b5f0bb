// The decoder for an unquantized 16-bit matrix, which treats 32 columns as a block.
template <class NumberType>
struct PlainNumbers {
  using Number = NumberType;
  using Reader = RawReader<64>;
  static constexpr int COLS = 32, RUN = 8, ZERO = 0, BITS = 16;
  static constexpr bool HAS_MIN = false;
  u32 pairs[Reader::ROWS][4];

  DEVICE void read(const Reader& reader) { reader.header<16>(reader.lane % 4 * 16, pairs); }
  DEVICE u32 pair(int row, int index) const { return pairs[row][index]; }
};

// The same for E4M3, which it gives as float16. It widens them on use, since doing so in `read`
// would stall the warp until the load arrived.
struct PlainFloat8 {
  using Number = Float16;
  using Reader = RawReader<32>;
  static constexpr int COLS = 32, RUN = 8, ZERO = 0, BITS = 16;
  static constexpr bool HAS_MIN = false;
  u32 bytes[Reader::ROWS][2];

  DEVICE void read(const Reader& reader) { reader.header<8>(reader.lane % 4 * 8, bytes); }

  DEVICE u32 pair(int row, int index) const {
    return widen_e4m3(__byte_perm(bytes[row][index / 2], 0, index % 2 ? 0x3424 : 0x1404));
  }
};
