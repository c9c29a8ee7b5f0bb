// d; for each octet, a 9-bit index and 7 signs; a nibble for each scale.
template <template <int> class>
struct IQ2_XS : GridBlock<74, 16> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 both = half_at(row, 2 + 8 * strip + 2 * octet_of(word));
    return signed_codes(half_of_eight(IQ2_XS_CODEBOOK, both & 511, word), eight_signs(both >> 9), word);
  }

  DEVICE float multiplier(int row, int group) const { return (nibble_at(row, 66, group) + 0.5f) * 0.25f; }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
