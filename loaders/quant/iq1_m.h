#include "grid_block.h"

// Block layout: the low byte of an index for every 8 columns; a nibble for each index, with its top
// 3 bits and the delta's sign; four 16-bit words, each with four 3-bit scales and a nibble of d.
template <template <int> class ReaderOf>
struct IQ1_M : GridBlock<IQ1_M<ReaderOf>, ReaderOf<56>, 16, 16> {
  DEVICE Word index(int row, int strip, u32 entry) const {
    const Word top = this->half_at(row, 32 + 2 * strip) >> 4 * entry & 7;
    return this->byte_at(row, 4 * strip + entry) | top << 8;
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word is_down = this->half_at(row, 32 + 2 * strip) >> 4 * this->octet_of(word) & 8;
    return this->codes_with_delta(this->template values<IQ1_M_CODEBOOK, 8>(row, strip, word), is_down);
  }

  DEVICE Real factor(int row) const {
    Word d{};
    UNROLL for (int i = 0; i < 4; i++) d |= this->half_at(row, 48 + 2 * i) >> 12 << 4 * i;
    return Float16::widen(d, 0) * 0.125f;
  }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * (this->half_at(row, 48 + group / 4 * 2) >> group % 4 * 3 & 7) + 1;
  }
};
