// The base of the decoders whose 4-bit values index a table of 16 signed values.
template <const signed char (&VALUES)[16], int ZERO_CODE>
struct NibbleCodebook {
  static constexpr int RUN = 4, ZERO = ZERO_CODE, BITS = ZERO == 128 ? 8 : 7;
  static constexpr bool HAS_MIN = false;

  template <int FIRST>
  static constexpr u32 FOUR = u32(VALUES[FIRST] + ZERO) | u32(VALUES[FIRST + 1] + ZERO) << 8 |
                              u32(VALUES[FIRST + 2] + ZERO) << 16 | u32(VALUES[FIRST + 3] + ZERO) << 24;

  // The codes for the low nibbles of the four bytes, or for the high ones.
  static DEVICE Word look_up(Word nibbles, bool high) {
    return look_up_nibbles<FOUR<0>, FOUR<4>, FOUR<8>, FOUR<12>>(nibbles, high);
  }
};
