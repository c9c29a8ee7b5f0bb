#include "grid_block.h"

// Block layout: the low byte of an index for every 8 columns; a nibble for each index, with its top
// 3 bits and the delta's sign; four 16-bit words, each with four 3-bit scales and a nibble of d.
template <template <int> class ReaderOf>
struct IQ1_M : GridBlock<ReaderOf<56>, 16, 16> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word rest = this->half_at(row, 32 + 2 * strip) >> 4 * octet;
    const Word index = this->byte_at(row, 4 * strip + octet) | (rest & 7) << 8;
    return this->codes_with_delta(this->half_of_eight(IQ1_M_CODEBOOK, index, word), rest & 8);
  }

  DEVICE Real factor(int row) const {
    Word d{};
    UNROLL for (int i = 0; i < 4; i++) d |= this->half_at(row, 48 + 2 * i) >> 12 << 4 * i;
    return Float16::widen(d, 0) * 0.125f;
  }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * (this->half_at(row, 48 + group / 4 * 2) >> group % 4 * 3 & 7) + 1;
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
