// The 16 bytes that start a Q4_K or Q5_K block: d, dmin, and eight 6-bit scales and mins.
template <int ROWS>
struct KHeader {
  static constexpr int COLS = 256, GROUP = 32, RUN = 8, ZERO = 0, MIN_BITS = 6;
  static constexpr bool HAS_MIN = true;
  u32 header[ROWS][4];

  // The first four values have a byte each. The last four are a nibble plus those bytes' top bits.
  static DEVICE u32 four_values(u32 bytes, u32 nibbles, int group) {
    return group < 4 ? and_or(bytes, 0x3f3f3f3f, 0) : and_or(nibbles, LOW_NIBBLES, bytes >> 2 & 0x30303030);
  }

  DEVICE u32 four_mins(int row, int group) const {
    return four_values(header[row][2], header[row][3] >> 4, group);
  }

  DEVICE float dmin(int row) const { return Float16::widen(header[row][0], 1); }

  DEVICE float factor(int row) const { return Float16::widen(header[row][0], 0); }

  DEVICE float multiplier(int row, int group) const {
    return byte_of(four_values(header[row][1], header[row][3], group), group % 4);
  }

  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }

  DEVICE float minimum(int row, int group) const {
    return dmin(row) * byte_of(four_mins(row, group), group % 4);
  }
};
