#include "grid_block.h"

// d; an index for every 4 columns; for each strip, a word of four times 7 signs and a scale.
template <template <int> class ReaderOf>
struct IQ3_XXS : GridBlock<ReaderOf<98>, 32> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word index = byte_of(this->half_at(row, 2 + 8 * strip + 2 * octet), word);
    const Word signs = this->eight_signs(this->word_at(row, 66 + 4 * strip) >> 7 * octet);
    return this->signed_codes(table_word(IQ3_XXS_CODEBOOK, index), signs, word);
  }

  DEVICE Real multiplier(int row, int group) const {
    return (to_real(this->half_at(row, 68 + 4 * group) >> 12) + 0.5f) * 0.5f;
  }

  DEVICE Real scale(int row, int group) const { return this->factor(row) * multiplier(row, group); }
};
