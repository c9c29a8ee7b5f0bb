// The 20 bytes that end a Q5_0 or Q5_1 block: 32 fifth bits, then 32 nibbles.
template <class Reader>
struct FiveBitCodes {
  static constexpr int COLS = 32, GROUP = 32, RUN = 4, BITS = 5;
  Word fifth_bits[Reader::ROWS][1], nibbles[Reader::ROWS][1];

  DEVICE void read_codes(const Reader& reader, int offset) {
    reader.template header<4>(offset, fifth_bits);
    reader.half_strip(offset + 4, nibbles);
  }

  DEVICE Word codes(int row, int, int word) const {
    const int column = Reader::template column<RUN>(Reader::own_lane(), word);
    return and_or(nibbles[row][0] >> 4 * word, LOW_NIBBLES, spread_nibble(fifth_bits[row][0], column, 4));
  }
};
