// d; an index for every 4 columns; for each strip, a word of four times 7 signs and a scale.
template <template <int> class>
struct IQ3_XXS : GridBlock<98, 32> {
  DEVICE u32 codes(int row, int strip, int word) const {
    const u32 octet = octet_of(word), index = byte_of(half_at(row, 2 + 8 * strip + 2 * octet), word);
    const u32 signs = eight_signs(word_at(row, 66 + 4 * strip) >> 7 * octet);
    return signed_codes(four_values(IQ3_XXS_CODEBOOK, index), signs, word);
  }

  DEVICE float multiplier(int row, int group) const { return ((half_at(row, 68 + 4 * group) >> 12) + 0.5f) * 0.5f; }
  DEVICE float scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
