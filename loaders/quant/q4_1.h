#include "scale_and_offset.h"

template <template <int> class ReaderOf>
struct Q4_1 : ScaleAndOffset<ReaderOf<20>::ROWS> {
  using Reader = ReaderOf<20>;
  static constexpr int COLS = 32, GROUP = 32, RUN = 4, BITS = 4;
  Word nibbles[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<4>(0, this->d_and_m);
    reader.half_strip(4, nibbles);
  }

  DEVICE Word codes(int row, int, int word) const { return nibbles[row][0] >> 4 * word & LOW_NIBBLES; }
};
