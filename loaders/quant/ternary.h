// 256 weights of -1, 0 or 1, times one scale.
template <class Reader>
struct Ternary {
  static constexpr int COLS = 256, GROUP = 32, ZERO = 1, BITS = 2;
  static constexpr bool HAS_MIN = false;
  Word d[Reader::ROWS][1];

  DEVICE Real factor(int row) const { return Reader::scale_in(d, row); }
  DEVICE Word multiplier(int, int) const { return Word{} + 1; }
  DEVICE Real scale(int row, int) const { return factor(row); }
};
