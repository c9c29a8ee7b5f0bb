#include "grid_block.h"

// Block layout: d; the low byte of an index for every 4 columns; the ninth bit of each index; a
// sign bit for each column; a 4-bit scale for every 32 columns.
template <template <int> class ReaderOf>
struct IQ3_S : GridBlock<IQ3_S<ReaderOf>, ReaderOf<110>, 32, 16> {
  DEVICE Word index(int row, int strip, u32 entry) const {
    const Word top = this->byte_at(row, 66 + strip) >> entry & 1;
    return byte_of(this->half_at(row, 2 + 8 * strip + entry / 2 * 2), entry % 2) | top << 8;
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word signs = this->byte_at(row, 74 + 4 * strip + this->octet_of(word));
    return this->signed_codes(this->template values<IQ3_S_CODEBOOK, 4>(row, strip, word), signs, word);
  }

  DEVICE Real factor(int row) const { return this->d(row); }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * this->nibble_at(row, 106, group) + 1;
  }
};
