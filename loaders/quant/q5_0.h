#include "five_bit_codes.h"

template <template <int> class ReaderOf>
struct Q5_0 : FiveBitCodes<ReaderOf<22>> {
  using Reader = ReaderOf<22>;
  static constexpr int ZERO = 16;
  static constexpr bool HAS_MIN = false;
  Word d[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template header<2>(0, d);
    this->read_codes(reader, 2);
  }

  DEVICE Real scale(int row, int) const { return Reader::scale_in(d, row); }
};
