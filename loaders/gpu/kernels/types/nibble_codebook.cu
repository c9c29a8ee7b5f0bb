// Nibbles that name one of 16 signed values. Byte permutations look up four at a time.
template <const signed char (&VALUES)[16], int ZERO_CODE>
struct NibbleCodebook {
  static constexpr int RUN = 4, ZERO = ZERO_CODE, BITS = ZERO == 128 ? 8 : 7;
  static constexpr bool HAS_MIN = false;

  template <int FIRST>
  static constexpr u32 FOUR = u32(VALUES[FIRST] + ZERO) | u32(VALUES[FIRST + 1] + ZERO) << 8 |
                              u32(VALUES[FIRST + 2] + ZERO) << 16 | u32(VALUES[FIRST + 3] + ZERO) << 24;

  // For the low nibbles of the four bytes, or the high ones. Both come from the same two lookups.
  static DEVICE u32 look_up(u32 nibbles, bool high) {
    const u32 within = nibbles & 0x77777777, which = and_or(nibbles >> 1, 0x44444444, 0x32103210);
    u32 codes[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 lower = permute(FOUR<0>, FOUR<4>, within >> 16 * i);
      codes[i] = permute(lower, permute(FOUR<8>, FOUR<12>, within >> 16 * i), which >> 16 * i);
    }
    return __byte_perm(codes[0], codes[1], high ? 0x7531 : 0x6420);
  }
};
