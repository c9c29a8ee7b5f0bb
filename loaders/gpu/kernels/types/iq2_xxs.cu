// d; then for each strip, four indices and a word of four times 7 signs and a scale.
template <template <int> class>
struct IQ2_XXS : GridBlock<66, 32> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 octet = octet_of(word), index = byte_at(row, 2 + 8 * strip + octet);
    const u32 signs = eight_signs(word_at(row, 6 + 8 * strip) >> 7 * octet);
    return signed_codes(half_of_eight(IQ2_XXS_CODEBOOK, index, word), signs, word);
  }

  DEVICE float multiplier(int row, int group) const { return ((half_at(row, 8 + 8 * group) >> 12) + 0.5f) * 0.25f; }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
