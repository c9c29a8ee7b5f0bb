// The 4 bytes that start a Q4_1 or Q5_1 block: d, and an m that is added to every weight.
template <int ROWS>
struct ScaleAndOffset {
  static constexpr int ZERO = 0, MIN_BITS = 1;
  static constexpr bool HAS_MIN = true;
  Word d_and_m[ROWS][1];

  DEVICE Real scale(int row, int) const { return Float16::widen(d_and_m[row][0], 0); }
  DEVICE Real dmin(int row) const { return -Float16::widen(d_and_m[row][0], 1); }
  DEVICE Word four_mins(int, int) const { return Word{} + 0x01010101; }
  DEVICE Real minimum(int row, int) const { return dmin(row); }
};
