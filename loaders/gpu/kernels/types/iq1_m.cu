// For each octet, an index's low byte; a nibble of its top 3 bits and a direction. Then four times:
// four 3-bit scales, and a nibble of d.
template <template <int> class>
struct IQ1_M : GridBlock<56, 16> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 octet = octet_of(word), rest = half_at(row, 32 + 2 * strip) >> 4 * octet;
    const u32 index = byte_at(row, 4 * strip + octet) | (rest & 7) << 8;
    return moved_codes(half_of_eight(IQ1_M_CODEBOOK, index, word), rest & 8);
  }

  DEVICE float factor(int row) const {
    u32 d = 0;
    UNROLL for (int i = 0; i < 4; i++) d |= half_at(row, 48 + 2 * i) >> 12 << 4 * i;
    return Float16::widen(d, 0);
  }

  DEVICE float multiplier(int row, int group) const {
    return ((half_at(row, 48 + group / 4 * 2) >> group % 4 * 3 & 7) + 0.5f) * 0.25f;
  }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
