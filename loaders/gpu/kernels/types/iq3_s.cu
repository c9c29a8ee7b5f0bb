// d; for every 4 columns, an index's low byte; its ninth bit; the signs; a nibble for each scale.
template <template <int> class>
struct IQ3_S : GridBlock<110, 32> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 octet = octet_of(word), top = byte_at(row, 66 + strip) >> (2 * octet + word) & 1;
    const u32 index = byte_of(half_at(row, 2 + 8 * strip + 2 * octet), word) | top << 8;
    return signed_codes(four_values(IQ3_S_CODEBOOK, index), byte_at(row, 74 + 4 * strip + octet), word);
  }

  DEVICE float multiplier(int row, int group) const { return 2 * nibble_at(row, 106, group) + 1; }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
