#include "ternary.h"

// Each byte is a base-3 fraction with one weight in each digit. The first 32 bytes hold five runs
// of 32 columns, one run per digit; the next 16 hold five runs of 16; the last 4, four runs of 4.
template <template <int> class ReaderOf>
struct TQ1_0 : Ternary<ReaderOf<54>> {
  using Reader = ReaderOf<54>;
  static constexpr int RUN = 4;
  Word first[Reader::ROWS][Reader::WORDS], next[Reader::ROWS][1], last[Reader::ROWS][1];

  DEVICE void read(const Reader& reader) {
    reader.template strip<RUN>(0, first);
    reader.half_strip(32, next);
    reader.template header<4>(48, last);
    reader.template header<2>(52, this->d);
  }

  static DEVICE Word digits(Word bytes, int place) {
    constexpr u32 EVEN = 0x00ff00ff;
    const u32 power = place == 4 ? 81 : 0x1b090301u >> 8 * place & 0xff;
    return pick_bytes(((bytes & EVEN) * power & EVEN) * 3, ((bytes >> 8 & EVEN) * power & EVEN) * 3, 0x7351);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    if (strip < 5) return digits(first[row][word], strip);
    const int run = 2 * (strip - 5) + word;
    return run < 5 ? digits(next[row][0], run) : digits(last[row][0], Reader::own_lane() % 4);
  }
};
