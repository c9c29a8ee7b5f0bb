#include "nibble_codebook.h"

template <template <int> class ReaderOf>
struct NVFP4 : NibbleCodebook<NVFP4_CODEBOOK, 16> {
  using Reader = ReaderOf<36>;
  static constexpr int COLS = 64, GROUP = 16;
  Word scales[Reader::ROWS][1], nibbles[4][Reader::ROWS][1];

  // A group's 8 bytes hold its first 8 columns in their low nibbles, and the rest in the high ones.
  DEVICE void read(const Reader& reader) {
    reader.template header<4>(0, scales);
    UNROLL for (int i = 0; i < 4; i++) reader.template header<4>(4 + 8 * i + reader.lane % 2 * 4, nibbles[i]);
  }

  DEVICE Word codes(int row, int strip, int word) const {
    const int shift = Reader::own_lane() / 2 % 2 * 4;
    const Word second = nibbles[2 * strip + 1][row][0] << (4 - shift) & ~LOW_NIBBLES;
    return look_up(and_or(nibbles[2 * strip][row][0] >> shift, LOW_NIBBLES, second), word);
  }

  // 256 / 2: an E4M3 scale read as a float16 is 256 times too small, and the codebook is doubled.
  DEVICE Real factor(int) const { return Real{} + 128; }

  DEVICE Real multiplier(int row, int group) const {
    const Word e4m3 = byte_of(scales[row][0], group);
    return Float16::widen(e4m3 == 0x7f ? Word{} : (e4m3 & 0x7f) << 7, 0);
  }

  DEVICE Real scale(int row, int group) const { return factor(row) * multiplier(row, group); }
};
