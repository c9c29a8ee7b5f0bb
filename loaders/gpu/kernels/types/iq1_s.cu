// d; for each octet, an index's low byte; for each strip, their top 3 bits, a scale and a direction.
template <template <int> class>
struct IQ1_S : GridBlock<50, 32> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 octet = octet_of(word), rest = half_at(row, 34 + 2 * strip);
    const u32 index = byte_at(row, 2 + 4 * strip + octet) | (rest >> 3 * octet & 7) << 8;
    return moved_codes(half_of_eight(IQ1_S_CODEBOOK, index, word), rest >> 15);
  }

  DEVICE float multiplier(int row, int group) const {
    return ((half_at(row, 34 + 2 * group) >> 12 & 7) + 0.5f) * 0.25f;
  }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
