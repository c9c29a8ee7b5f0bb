#include "grid_block.h"

// Block layout: d; the low byte of an index for every 8 columns; a sign bit for each column; the
// top 2 bits of each index; a 4-bit scale for every 16 columns.
template <template <int> class ReaderOf>
struct IQ2_S : GridBlock<ReaderOf<82>, 16, 64> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word top = this->byte_at(row, 66 + strip) >> 2 * octet & 3;
    const Word sizes = this->half_of_eight(IQ2_S_CODEBOOK, this->byte_at(row, 2 + 4 * strip + octet) | top << 8, word);
    return this->signed_codes(sizes, this->byte_at(row, 34 + 4 * strip + octet), word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * this->nibble_at(row, 74, group) + 1;
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
