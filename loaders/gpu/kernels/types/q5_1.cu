template <template <int> class ReaderOf>
struct Q5_1 : FiveBitCodes<ReaderOf<24>> {
  using Reader = ReaderOf<24>;
  static constexpr int ZERO = 0;
  static constexpr bool HAS_MIN = true;
  u32 d_and_m[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<4>(0, d_and_m);
    this->read_codes(reader, 4);
  }

  DEVICE float scale(int row, int) const { return Float16::widen(d_and_m[row][0], 0); }
  DEVICE float dmin(int row) const { return -Float16::widen(d_and_m[row][0], 1); }
  DEVICE u32 four_mins(int, int) const { return 0x01010101; }
  DEVICE float minimum(int row, int) const { return dmin(row); }
};
