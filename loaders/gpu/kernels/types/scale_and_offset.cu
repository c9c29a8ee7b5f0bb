// The 4 bytes that start a Q4_1 or Q5_1 block: d, and an m that is added to every weight.
template <int ROWS>
struct ScaleAndOffset {
  static constexpr int ZERO = 0, MIN_BITS = 1;
  static constexpr bool HAS_MIN = true;
  u32 d_and_m[ROWS][1];

  DEVICE float scale(int row, int) const { return Float16::widen(d_and_m[row][0], 0); }
  DEVICE float dmin(int row) const { return -Float16::widen(d_and_m[row][0], 1); }
  DEVICE u32 four_mins(int, int) const { return 0x01010101; }
  DEVICE float minimum(int row, int) const { return dmin(row); }
};
