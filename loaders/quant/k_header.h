// The 16 bytes that start a Q4_K or Q5_K block: d, dmin, and eight 6-bit scales and mins.
template <int ROWS>
struct KHeader {
  static constexpr int COLS = 256, GROUP = 32, RUN = 8, ZERO = 0, MIN_BITS = 6;
  static constexpr bool HAS_MIN = true;
  Word header[ROWS][4];

  // Unpacks four 6-bit scales or mins. Groups 0-3 have theirs in the low 6 bits of `bytes`. Groups
  // 4-7 have their low 4 bits in `nibbles`, and their top 2 in the top bits of `bytes`.
  static DEVICE Word four_values(Word bytes, Word nibbles, int group) {
    return group < 4 ? and_or(bytes, 0x3f3f3f3f, 0) : and_or(nibbles, LOW_NIBBLES, bytes >> 2 & 0x30303030);
  }

  DEVICE Word four_mins(int row, int group) const {
    return four_values(header[row][2], header[row][3] >> 4, group);
  }

  DEVICE Real dmin(int row) const { return Float16::widen(header[row][0], 1); }

  DEVICE Real factor(int row) const { return Float16::widen(header[row][0], 0); }

  DEVICE Word multiplier(int row, int group) const {
    return byte_of(four_values(header[row][1], header[row][3], group), group % 4);
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }

  DEVICE Real minimum(int row, int group) const {
    return dmin(row) * to_real(byte_of(four_mins(row, group), group % 4));
  }
};
