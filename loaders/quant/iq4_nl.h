#include "nibble_codebook.h"

template <template <int> class ReaderOf>
struct IQ4_NL : NibbleCodebook<IQ4_NL_CODEBOOK, 128> {
  using Reader = ReaderOf<18>;
  static constexpr int COLS = 32, GROUP = 32;
  Word d[Reader::ROWS][1], nibbles[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<2>(0, d);
    reader.half_strip(2, nibbles);
  }

  DEVICE Word codes(int row, int, int word) const { return look_up(nibbles[row][0], word); }
  DEVICE Real scale(int row, int) const { return Reader::scale_in(d, row); }
};
