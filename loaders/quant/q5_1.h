#include "scale_and_offset.h"
#include "five_bit_codes.h"

template <template <int> class ReaderOf>
struct Q5_1 : ScaleAndOffset<ReaderOf<24>::ROWS>, FiveBitCodes<ReaderOf<24>> {
  using Reader = ReaderOf<24>;

  DEVICE void read(const Reader& reader) {
    reader.template header<4>(0, this->d_and_m);
    this->read_codes(reader, 4);
  }
};
