#include "grid_block.h"

// Block layout: d; a 9-bit index and 7 sign bits for every 8 columns; a 4-bit scale for every 16.
template <template <int> class ReaderOf>
struct IQ2_XS : GridBlock<IQ2_XS<ReaderOf>, ReaderOf<74>, 16, 64> {
  DEVICE Word index(int row, int strip, u32 entry) const {
    return this->half_at(row, 2 + 8 * strip + 2 * entry) & 511;
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word seven = this->half_at(row, 2 + 8 * strip + 2 * this->octet_of(word)) >> 9;
    const Word sizes = this->template values<IQ2_XS_CODEBOOK, 8>(row, strip, word);
    return this->signed_codes(sizes, seven_bits_and_parity(seven, 0), word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * this->nibble_at(row, 66, group) + 1;
  }
};
