#include "grid_block.h"

// Block layout: d; the low byte of an index for every 8 columns; then, for every 32 columns, a
// 16-bit word with the top 3 bits of their four indices, a 3-bit scale and the delta's sign.
template <template <int> class ReaderOf>
struct IQ1_S : GridBlock<IQ1_S<ReaderOf>, ReaderOf<50>, 32, 16> {
  DEVICE Word index(int row, int strip, u32 entry) const {
    const Word top = this->half_at(row, 34 + 2 * strip) >> 3 * entry & 7;
    return this->byte_at(row, 2 + 4 * strip + entry) | top << 8;
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word is_down = this->half_at(row, 34 + 2 * strip) >> 15;
    return this->codes_with_delta(this->template values<IQ1_S_CODEBOOK, 8>(row, strip, word), is_down);
  }

  DEVICE Real factor(int row) const { return this->d(row) * 0.125f; }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * (this->half_at(row, 34 + 2 * group) >> 12 & 7) + 1;
  }
};
