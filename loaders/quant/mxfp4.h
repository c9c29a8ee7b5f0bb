#include "nibble_codebook.h"

template <template <int> class ReaderOf>
struct MXFP4 : NibbleCodebook<MXFP4_CODEBOOK, 16> {
  using Reader = ReaderOf<17>;
  static constexpr int COLS = 32, GROUP = 32;
  Word exponents[Reader::ROWS][1], nibbles[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<1>(0, exponents);
    reader.half_strip(1, nibbles);
  }

  DEVICE Word codes(int row, int, int word) const { return look_up(nibbles[row][0], word); }

  // 2^(e - 128). For e = 0 and 1 that is subnormal, and the second argument of max gives its bits.
  DEVICE Real scale(int row, int) const {
    const auto e = as_signed(Reader::byte_in(exponents, row));
    return real_from_bits(max((e - 1) * (1 << 23), (e + 1) * (1 << 21)));
  }
};
