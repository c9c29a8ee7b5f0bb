#include "grid_block.h"

// Block layout: d; the low byte of an index for every 4 columns; the ninth bit of each index; a
// sign bit for each column; a 4-bit scale for every 32 columns.
template <template <int> class ReaderOf>
struct IQ3_S : GridBlock<ReaderOf<110>, 32, 16> {
  DEVICE Word codes(int row, int strip, int word) const {
    const u32 octet = this->octet_of(word);
    const Word top = this->byte_at(row, 66 + strip) >> (2 * octet + word) & 1;
    const Word index = byte_of(this->half_at(row, 2 + 8 * strip + 2 * octet), word) | top << 8;
    return this->signed_codes(table_word(IQ3_S_CODEBOOK, index), this->byte_at(row, 74 + 4 * strip + octet), word);
  }

  DEVICE Real factor(int row) const { return this->d(row); }

  DEVICE Word multiplier(int row, int group) const {
    return 2 * this->nibble_at(row, 106, group) + 1;
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * to_real(multiplier(row, group)); }
};
