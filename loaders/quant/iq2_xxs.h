#include "grid_block.h"

// Block layout: d; then, for every 32 columns, four 8-bit indices and a 32-bit word that holds 7
// sign bits for each index and a 4-bit scale.
template <template <int> class ReaderOf>
struct IQ2_XXS : GridBlock<IQ2_XXS<ReaderOf>, ReaderOf<66>, 32, 64> {
  DEVICE Word index(int row, int strip, u32 entry) const {
    return this->byte_at(row, 2 + 8 * strip + entry);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word signs = seven_bits_and_parity(this->word_at(row, 6 + 8 * strip), this->octet_of(word));
    return this->signed_codes(this->template values<IQ2_XXS_CODEBOOK, 8>(row, strip, word), signs, word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * (this->half_at(row, 8 + 8 * group) >> 12) + 1;
  }
};
