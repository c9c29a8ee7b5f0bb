#include "grid_block.h"

// Block layout: d; an 8-bit index for every 4 columns; then, for every 32 columns, a 32-bit word
// that holds four sets of 7 sign bits and a 4-bit scale.
template <template <int> class ReaderOf>
struct IQ3_XXS : GridBlock<ReaderOf<98>, 32> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word sizes = this->entry_at(IQ3_XXS_CODEBOOK, row, 2 + 8 * strip + 2 * octet, word);
    const Word signs = this->eight_signs(this->word_at(row, 66 + 4 * strip) >> 7 * octet);
    return this->signed_codes(sizes, signs, word);
  }

  DEVICE Real multiplier(int row, int group) const {
    return (to_real(this->half_at(row, 68 + 4 * group) >> 12) + 0.5f) * 0.5f;
  }

  DEVICE Real scale(int row, int group) const { return this->factor(row) * multiplier(row, group); }
};
