// The base of the IQ1, IQ2 and IQ3 decoders, whose indices each select 4 or 8 weights from a
// codebook (ggml's "grid"). A lane needs scattered bytes of the raw block, so they are loaded on
// use, and `read` only prefetches them.
//
// The smaller ZERO_CODE is, the more products a CPU can add up in 16 bits.
template <class Decoder, class RawBlocks, int GROUP_COLS, int ZERO_CODE>
struct GridBlock : FineScales {
  using Reader = RawBlocks;
  static constexpr int COLS = 256, GROUP = GROUP_COLS, RUN = GROUP / 4, ZERO = ZERO_CODE, BITS = 7;
  static constexpr bool HAS_MIN = false;
  typename Reader::Address blocks[Reader::ROWS];

  DEVICE void read(const Reader& reader) { reader.prefetch_blocks(blocks); }

  DEVICE Word byte_at(int row, u32 offset) const { return Reader::load_byte(blocks[row], offset); }
  DEVICE Word half_at(int row, u32 offset) const { return Reader::load_half(blocks[row], offset); }
  DEVICE Word word_at(int row, u32 offset) const { return Reader::load_word(blocks[row], offset); }

  // The entry of a codebook that byte 2 * pair + byte from `offset` on selects.
  template <const auto& CODEBOOK>
  DEVICE Word entry_at(int row, u32 offset, u32 pair, int byte) const {
    return Reader::template load_entry<CODEBOOK>(blocks[row], offset, pair, byte);
  }

  DEVICE Word nibble_at(int row, u32 offset, int index) const {
    return byte_at(row, offset + index / 2) >> 4 * (index % 2) & 15;
  }

  DEVICE Real d(int row) const { return Float16::widen(half_at(row, 0), 0); }

  DEVICE const Decoder& decoder() const { return static_cast<const Decoder&>(*this); }

  DEVICE Real scale(int row, int group) const {
    return decoder().factor(row) * to_real(decoder().multiplier(row, group));
  }

  // An octet is 8 columns, so a strip has four. Each word of a lane's codes is half an octet.
  static DEVICE u32 octet_of(int word) {
    return RUN == 8 ? Reader::own_lane() % 4 : 2 * word + Reader::own_lane() / 2 % 2;
  }
  static DEVICE u32 half_of(int word) { return RUN == 8 ? word : Reader::own_lane() % 2; }

  // The indices of one strip's entries.
  struct Indices {
    const Decoder& decoder;
    int row, strip;

    DEVICE Word operator()(u32 entry) const { return decoder.index(row, strip, entry); }
  };

  // A word's values in a codebook whose entries have ENTRY_COLS of them.
  template <const auto& CODEBOOK, int ENTRY_COLS>
  DEVICE Word values(int row, int strip, int word) const {
    const u32 entry = ENTRY_COLS == 8 ? octet_of(word) : 2 * octet_of(word) + word;
    return Grid<CODEBOOK, ENTRY_COLS>::template look_up<RUN>(Indices{decoder(), row, strip}, entry, half_of(word));
  }

  // `signs` has a bit for each of an octet's weights. Some types store only seven, and keep the number
  // of minus signs even, so that the eighth is their parity.
  static DEVICE Word signed_codes(Word sizes, Word signs, int word) {
    return signed_codes_of<ZERO>(sizes, signs, half_of(word));
  }

  // IQ1 weights are -1, 0 or 1, plus or minus a delta of 1/8. Returns their codes, in eighths.
  static DEVICE Word codes_with_delta(Word values, Word is_down) {
    static_assert(ZERO == 16, "the xor adds 2 to each value");
    const Word deltas = is_down != 0 ? Word{} - 0x01010101u : Word{} + 0x01010101u;
    return 8 * ((values & 0x03030303) ^ 0x02020202) + deltas;
  }
};
