#include "grid_block.h"

// Block layout: d; then, for every 32 columns, four 8-bit indices and a 32-bit word that holds 7
// sign bits for each index and a 4-bit scale.
template <template <int> class ReaderOf>
struct IQ2_XXS : GridBlock<ReaderOf<66>, 32> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word index = this->byte_at(row, 2 + 8 * strip + octet);
    const Word signs = this->eight_signs(this->word_at(row, 6 + 8 * strip) >> 7 * octet);
    return this->signed_codes(this->half_of_eight(IQ2_XXS_CODEBOOK, index, word), signs, word);
  }

  DEVICE Real multiplier(int row, int group) const {
    return (to_real(this->half_at(row, 8 + 8 * group) >> 12) + 0.5f) * 0.25f;
  }

  DEVICE Real scale(int row, int group) const { return this->factor(row) * multiplier(row, group); }
};
