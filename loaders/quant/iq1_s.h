#include "grid_block.h"

// Block layout: d; the low byte of an index for every 8 columns; then, for every 32 columns, a
// 16-bit word with the top 3 bits of their four indices, a 3-bit scale and the delta's sign.
template <template <int> class ReaderOf>
struct IQ1_S : GridBlock<ReaderOf<50>, 32, 16> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word rest = this->half_at(row, 34 + 2 * strip);
    const Word index = this->byte_at(row, 2 + 4 * strip + octet) | (rest >> 3 * octet & 7) << 8;
    return this->codes_with_delta(this->half_of_eight(IQ1_S_CODEBOOK, index, word), rest >> 15);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * (this->half_at(row, 34 + 2 * group) >> 12 & 7) + 1;
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
