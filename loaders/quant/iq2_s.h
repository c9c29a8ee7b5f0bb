#include "grid_block.h"

// Block layout: d; the low byte of an index for every 8 columns; a sign bit for each column; the
// top 2 bits of each index; a 4-bit scale for every 16 columns.
template <template <int> class ReaderOf>
struct IQ2_S : GridBlock<IQ2_S<ReaderOf>, ReaderOf<82>, 16, 64> {
  DEVICE Word index(int row, int strip, u32 entry) const {
    const Word top = this->byte_at(row, 66 + strip) >> 2 * entry & 3;
    return this->byte_at(row, 2 + 4 * strip + entry) | top << 8;
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word signs = this->byte_at(row, 34 + 4 * strip + this->octet_of(word));
    return this->signed_codes(this->template values<IQ2_S_CODEBOOK, 8>(row, strip, word), signs, word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * this->nibble_at(row, 74, group) + 1;
  }
};
