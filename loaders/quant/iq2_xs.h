#include "grid_block.h"

// Block layout: d; a 9-bit index and 7 sign bits for every 8 columns; a 4-bit scale for every 16.
template <template <int> class ReaderOf>
struct IQ2_XS : GridBlock<ReaderOf<74>, 16, 64> {
  DEVICE Word codes(int row, int strip, int word) const {
    const Word both = this->half_at(row, 2 + 8 * strip + 2 * this->octet_of(word));
    return this->signed_codes(this->half_of_eight(IQ2_XS_CODEBOOK, both & 511, word),
        seven_bits_and_parity(both >> 9, 0), word);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * this->nibble_at(row, 66, group) + 1;
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
