// d; for each octet, an index's low byte; its signs; its top 2 bits; a nibble for each scale.
template <template <int> class>
struct IQ2_S : GridBlock<82, 16> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 octet = octet_of(word), top = byte_at(row, 66 + strip) >> 2 * octet & 3;
    const u32 sizes = half_of_eight(IQ2_S_CODEBOOK, byte_at(row, 2 + 4 * strip + octet) | top << 8, word);
    return signed_codes(sizes, byte_at(row, 34 + 4 * strip + octet), word);
  }

  DEVICE float multiplier(int row, int group) const { return (nibble_at(row, 74, group) + 0.5f) * 0.25f; }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
