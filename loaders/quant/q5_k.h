#include "k_header.h"

template <template <int> class ReaderOf>
struct Q5_K : KHeader<ReaderOf<176>::ROWS> {
  using Reader = ReaderOf<176>;
  static constexpr int BITS = 5;
  Word fifth_bits[Reader::ROWS][Reader::WORDS], nibbles[4][Reader::ROWS][Reader::WORDS];

  DEVICE void read(const Reader& reader) {
    reader.template header<16>(0, this->header);
    reader.template strip<8>(16, fifth_bits);
    UNROLL for (int i = 0; i < 4; i++) reader.template strip<8>(48 + 32 * i, nibbles[i]);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const Word high = move_bit(fifth_bits[row][word], strip, 4) & 0x10101010;
    return and_or(nibbles[strip / 2][row][word] >> 4 * (strip % 2), LOW_NIBBLES, high);
  }
};
