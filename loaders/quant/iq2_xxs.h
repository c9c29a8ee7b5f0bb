#include "grid_block.h"

// Block layout: d; then, for every 32 columns, four 8-bit indices and a 32-bit word that holds 7
// sign bits for each index and a 4-bit scale.
template <template <int> class ReaderOf>
struct IQ2_XXS : GridBlock<ReaderOf<66>, 32, 64> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word index = this->byte_at(row, 2 + 8 * strip + octet);
    const Word signs = seven_bits_and_parity(this->word_at(row, 6 + 8 * strip), octet);
    return this->signed_codes(this->half_of_eight(IQ2_XXS_CODEBOOK, index, word), signs, word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * (this->half_at(row, 8 + 8 * group) >> 12) + 1;
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
