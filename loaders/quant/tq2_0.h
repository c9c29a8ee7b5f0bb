#include "ternary.h"

template <template <int> class ReaderOf>
struct TQ2_0 : Ternary<ReaderOf<66>> {
  using Reader = ReaderOf<66>;
  static constexpr int RUN = 8;
  Word bit_pairs[2][Reader::ROWS][Reader::WORDS];

  DEVICE void read(const Reader& reader) {
    UNROLL for (int i = 0; i < 2; i++) reader.template strip<RUN>(32 * i, bit_pairs[i]);
    reader.template header<2>(64, this->d);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    return bit_pairs[strip / 4][row][word] >> 2 * (strip % 4) & 0x03030303;
  }
};
