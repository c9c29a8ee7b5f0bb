#include "grid_block.h"

// Block layout: d; an 8-bit index for every 4 columns; then, for every 32 columns, a 32-bit word
// that holds four sets of 7 sign bits and a 4-bit scale. ggml's codebook has only even values, and the
// one here has their halves.
template <template <int> class ReaderOf>
struct IQ3_XXS : GridBlock<IQ3_XXS<ReaderOf>, ReaderOf<98>, 32, 32> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word sizes = this->template entry_at<IQ3_XXS_CODEBOOK>(row, 2 + 8 * strip, octet, word);
    const Word signs = seven_bits_and_parity(this->word_at(row, 66 + 4 * strip), octet);
    return this->signed_codes(sizes, signs, word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.5f; }

  DEVICE Word multiplier(int row, int group) const {
    return this->half_at(row, 68 + 4 * group) >> 11 | 1;
  }
};
