#include "k_header.h"

template <template <int> class ReaderOf>
struct Q4_K : KHeader<ReaderOf<144>::ROWS> {
  using Reader = ReaderOf<144>;
  static constexpr int BITS = 4;
  Word nibbles[4][Reader::ROWS][Reader::WORDS];

  DEVICE void read(const Reader& reader) {
    reader.template header<16>(0, this->header);
    UNROLL for (int i = 0; i < 4; i++) reader.template strip<8>(16 + 32 * i, nibbles[i]);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    return nibbles[strip / 2][row][word] >> 4 * (strip % 2) & LOW_NIBBLES;
  }
};
